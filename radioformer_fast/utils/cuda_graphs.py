"""Capture and replay of CUDA graphs. For a single map, kernel launch overhead exceeds the kernels' run time."""

import contextlib
import functools
import gc
import threading
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

type GraphCallable[T] = Callable[[], T]

SIDE_STREAM_COUNT = 8
# Held while a capture stream is in use: whatever another thread launched on it would be recorded in the graph.
CAPTURE_LOCK = threading.RLock()


class _Fork(NamedTuple):
    """The start of the graph being captured, and the side streams that it has not used yet."""

    start_event: torch.cuda.Event
    unused_streams: list[torch.cuda.Stream]


_fork: ContextVar[_Fork | None] = ContextVar("fork", default=None)
# PyTorch 2.11's allocators keep a pointer to a graph whose capture was invalidated, so it must not be destroyed.
_invalidated_graphs: list[torch.cuda.CUDAGraph] = []


def run_on_side_stream[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Decorates a function that reads only a graph's inputs. In a capture, it is recorded as a parallel branch."""

    @functools.wraps(function)
    def call_on_side_stream(*arguments: P.args, **options: P.kwargs) -> T:
        fork = _fork.get()
        if fork is None or not fork.unused_streams:
            return function(*arguments, **options)
        # One stream for each branch: a second branch could reuse memory that the main stream is still reading.
        side_stream = fork.unused_streams.pop()
        side_stream.wait_event(fork.start_event)
        try:
            with torch.cuda.stream(side_stream):
                return function(*arguments, **options)
        finally:
            torch.cuda.current_stream().wait_stream(side_stream)

    return call_on_side_stream


def disable_side_streams() -> contextlib.AbstractContextManager[None]:
    """Keeps `run_on_side_stream` functions on the current stream, for a graph that computes their arguments."""
    return _set_fork(None)


class CudaGraphCache:
    """Runs a function eagerly on the first call with a key, which compiles its kernels, and as a graph afterwards.

    The function must read the same tensors each time, and may return any pytree of tensors. The graphs share one memory
    pool, so calls must not overlap. During a caller's capture, the function is recorded in the caller's graph.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.is_cuda = device.type == "cuda"
        self.replays: dict[Hashable, GraphCallable[object] | None] = {}
        self.pool = torch.cuda.graph_pool_handle() if self.is_cuda else None

    def run[T](self, key: Hashable, function: GraphCallable[T]) -> T:
        """Returns a copy of the result of `function`."""
        return cast(T, tree_map_only(Tensor, Tensor.clone, self.run_without_copy(key, function)))

    def run_without_copy[T](self, key: Hashable, function: GraphCallable[T]) -> T:
        """Returns the result of `function`, in memory that the next call with any key may overwrite."""
        if self.is_cuda and torch.cuda.is_current_stream_capturing():
            with _set_fork(None):  # the inputs may be written after the enclosing graph's start
                return function()
        replay = self.replays.get(key)
        if replay is None:
            if key not in self.replays:
                result = self.warm_up(function)
                self.replays[key] = None
                return result
            replay = self.capture(function)
            self.replays[key] = replay
        return cast(T, replay())

    def warm_up[T](self, function: GraphCallable[T]) -> T:
        """Runs `function` on the capture stream: cuBLAS workspaces and gradient accumulators belong to a stream."""
        if not self.is_cuda:
            return function()
        with _use_capture_stream(self.device):
            result = function()
        for leaf in tree_leaves(result):
            if isinstance(leaf, Tensor) and leaf.is_cuda:
                leaf.record_stream(torch.cuda.current_stream(leaf.device))
        return result

    def capture[T](self, function: GraphCallable[T]) -> GraphCallable[T]:
        """Records `function` without running it, and returns a function that replays it."""
        if not self.is_cuda:
            return function
        with _use_capture_stream(self.device) as side_streams:
            _release_cache_if_memory_is_low()
            try:
                with self._record_graph() as graph:
                    start_event = torch.cuda.current_stream().record_event()
                    with _set_fork(_Fork(start_event, side_streams)):
                        result = function()
            except BaseException:
                self.pool = torch.cuda.graph_pool_handle()  # PyTorch may reject the pool of a failed capture
                raise

        def replay() -> T:
            graph.replay()
            return result

        return replay

    @contextlib.contextmanager
    def _record_graph(self) -> Iterator[torch.cuda.CUDAGraph]:
        """Not `torch.cuda.graph`, which synchronizes the device and so invalidates other threads' captures."""
        graph = torch.cuda.CUDAGraph()
        with _disable_garbage_collection():
            _begin_capture(graph, self.pool)
            try:
                yield graph
            except BaseException:
                with contextlib.suppress(RuntimeError):  # the original error is more informative
                    self._end_capture(graph)
                raise
            self._end_capture(graph)

    def _end_capture(self, graph: torch.cuda.CUDAGraph) -> None:
        """If CUDA invalidated the capture, also restores the state that PyTorch 2.11 leaves in capture mode."""
        try:
            graph.capture_end()
        except RuntimeError:
            _invalidated_graphs.append(graph)
            with contextlib.suppress(RuntimeError):  # later versions have already ended it
                torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), self.pool)  # type: ignore[arg-type]
            # Only a complete capture takes the default random generator out of capture mode.
            recovery_graph = torch.cuda.CUDAGraph()
            _begin_capture(recovery_graph, None)
            torch.zeros(1, device=self.device)
            recovery_graph.capture_end()
            raise


def _begin_capture(graph: torch.cuda.CUDAGraph, pool: "torch.cuda._POOL_HANDLE | None") -> None:
    # The generator's state is allocated here and updated by later captures, so it must not be an inference tensor.
    with torch.inference_mode(False):
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")  # other threads may keep using the GPU


@functools.cache
def _get_streams(device_index: int) -> tuple[torch.cuda.Stream, ...]:
    """Returns the capture stream and the side streams. They are cached: a pool reuses memory only within a stream.

    PyTorch assigns 32 streams of each priority round-robin, so at the default priority a caller could get these too.
    """
    return tuple(torch.cuda.Stream(device_index, priority=-1) for _ in range(1 + SIDE_STREAM_COUNT))


@contextlib.contextmanager
def _use_capture_stream(device: torch.device) -> Iterator[list[torch.cuda.Stream]]:
    """Makes the capture stream of `device` current, in order with the caller's stream. Yields the side streams."""
    with CAPTURE_LOCK, torch.cuda.device(device):
        capture_stream, *side_streams = _get_streams(torch.cuda.current_device())
        caller_stream = torch.cuda.current_stream()
        capture_stream.wait_stream(caller_stream)
        try:
            with torch.cuda.stream(capture_stream):
                yield side_streams
        finally:
            caller_stream.wait_stream(capture_stream)


@contextlib.contextmanager
def _set_fork(fork: _Fork | None) -> Iterator[None]:
    token = _fork.set(fork)
    try:
        yield
    finally:
        _fork.reset(token)


@contextlib.contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """A collection could destroy an unreachable CUDA graph, which invalidates the capture in progress."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _release_cache_if_memory_is_low() -> None:
    """During a capture the allocator cannot free its cache, so free it first if it exceeds the device's free memory."""
    free_bytes, _ = torch.cuda.mem_get_info()
    if free_bytes < torch.cuda.memory_reserved() - torch.cuda.memory_allocated():
        torch.cuda.empty_cache()
