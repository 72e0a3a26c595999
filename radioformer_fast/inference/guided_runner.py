"""The state that all estimators with the same guided weights share: packed weights and CUDA graphs."""

import threading
from collections.abc import Callable, Hashable

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from radioformer_fast.models.guided import GuidedRadioFormer
from radioformer_fast.models.wall_classifiers import PackedWallClassifier
from radioformer_fast.utils.cuda_graphs import CudaGraphCache, disable_side_streams

from .runners import EagerRunner

MAX_GRAPHS = 16
CURRENT_DEVICE = -1  # `torch.cuda.device` does nothing for a negative index


class GuidedRunner(EagerRunner):
    """Runs the RadioFormer of `guided_model`, and replays functions over fixed input buffers."""

    def __init__(self, guided_model: GuidedRadioFormer, device: torch.device, backend: str) -> None:
        super().__init__(guided_model.radioformer, device, backend, classifies_walls=False)
        self.guided_model = guided_model
        self.wall_classifier = PackedWallClassifier(guided_model.wall_classifier)
        self.graphs = CudaGraphCache(device)
        self.buffers: dict[Hashable, list[Tensor]] = {}
        self.lock = threading.Lock()
        self.is_cuda = device.type == "cuda"
        self.completion_event = torch.cuda.Event() if self.is_cuda else None

    def replay_graph[Inputs, Output](
        self, key: Hashable, function: Callable[[Inputs], Output], inputs: Inputs, capacities: tuple[int | None, ...]
    ) -> Output:
        """Returns `function` of a padded copy of `inputs`. From the second call with a key, it replays a CUDA graph.

        key: determines `function` and the inputs' trailing dimensions. It must reference every constant tensor that
            `function` reads, so that those outlive the graph.
        inputs: a pytree of tensors and None.
        capacities: each leaf's padded first dimension, or None for None. The padding holds zeros or earlier inputs.
        """
        leaves, structure = tree_flatten(inputs)
        key = (key, capacities)
        sized_inputs = [(leaf, size) for leaf, size in zip(leaves, capacities, strict=True) if size is not None]
        with self.lock, torch.cuda.device(self.device if self.is_cuda else CURRENT_DEVICE):
            if self.completion_event is not None:
                self.completion_event.wait()  # the previous call may be running on another stream
            buffers = self._fill_buffers(key, sized_inputs)

            def run_on_buffers() -> Output:
                buffer_iterator = iter(buffers)
                buffered_leaves = [None if leaf is None else next(buffer_iterator) for leaf in leaves]
                with disable_side_streams():  # the network's inputs are computed within the graph
                    return function(tree_unflatten(buffered_leaves, structure))

            try:
                return self.graphs.run(key, run_on_buffers)
            finally:
                if self.completion_event is not None:
                    self.completion_event.record()

    def _fill_buffers(self, key: Hashable, sized_inputs: list[tuple[Tensor, int]]) -> list[Tensor]:
        """Copies each (tensor, capacity) to the start of its buffer for `key`, and returns the buffers."""
        if key not in self.buffers:
            if len(self.buffers) == MAX_GRAPHS:
                self._release_graphs()
            with torch.inference_mode(False):
                self.buffers[key] = [
                    torch.zeros(capacity, *tensor.shape[1:], dtype=tensor.dtype, device=self.device)
                    for tensor, capacity in sized_inputs
                ]
        buffers = self.buffers[key]
        for buffer, (tensor, _) in zip(buffers, sized_inputs, strict=True):
            source = tensor.pin_memory() if tensor.is_cpu and self.is_cuda else tensor
            buffer[: len(tensor)].copy_(source, non_blocking=True)
        return buffers

    def _release_graphs(self) -> None:
        """Releases all graphs at once: they share one memory pool, which is freed only with the last of them."""
        if self.completion_event is not None:
            self.completion_event.synchronize()
        self.graphs = CudaGraphCache(self.device)
        self.buffers.clear()
