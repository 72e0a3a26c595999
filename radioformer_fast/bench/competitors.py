"""Other runtimes for a PyTorch module: eager mode, torch.compile, ONNX Runtime and OpenVINO."""

import copy
import logging
import sys
import tempfile
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from radioformer_fast.kernels.backends import has_bf16

from .harness import BenchmarkConfig, RunnerUnavailableError

if TYPE_CHECKING:
    import openvino

type Inputs = tuple[Tensor, ...]
type ChunkRunner = Callable[[list[Inputs]], object]  # from the chunks of a batch to the whole batch's output

DTYPE_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"}
ONNX_RUNTIME_ERROR_SEVERITY = 3

# Serialized ONNX models by module and input shapes: the fp32 and int8 sessions share one slow export.
_onnx_exports: weakref.WeakKeyDictionary[nn.Module, dict[tuple[torch.Size, ...], bytes]] = weakref.WeakKeyDictionary()


class Competitor(NamedTuple):
    build_runner: Callable[[nn.Module, Inputs], ChunkRunner]  # takes the module and one example chunk
    runs_chunks_in_parallel: bool = False


def get_fastest_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        return torch.float16
    return torch.bfloat16 if has_bf16(device) else torch.float32


def select_competitors(config: BenchmarkConfig) -> dict[str, Competitor]:
    """Returns the competitors for `config.device`, by runner name."""
    dtype = get_fastest_dtype(config.device)
    dtype_name = DTYPE_NAMES[dtype]
    competitors = {
        "eager fp32": Competitor(partial(build_eager_runner, torch.float32)),
        f"eager {dtype_name}": Competitor(partial(build_eager_runner, dtype)),
    }
    if config.quick:
        return competitors
    competitors[f"torch.compile {dtype_name}"] = Competitor(partial(build_compiled_runner, dtype))
    if config.device.type == "cpu":
        competitors |= {
            "ONNX Runtime fp32": Competitor(partial(build_onnx_runner, quantize=False)),
            "ONNX Runtime int8": Competitor(partial(build_onnx_runner, quantize=True)),
            f"OpenVINO {dtype_name}": Competitor(partial(build_openvino_latency_runner, dtype)),
            f"OpenVINO {dtype_name}, throughput": Competitor(
                partial(build_openvino_throughput_runner, dtype), runs_chunks_in_parallel=True
            ),
        }
    return competitors


def build_eager_runner(dtype: torch.dtype, module: nn.Module, _example: Inputs) -> ChunkRunner:
    return _build_sequential_runner(copy.deepcopy(module).to(dtype))


def build_compiled_runner(dtype: torch.dtype, module: nn.Module, example: Inputs) -> ChunkRunner:
    """Compiles with frozen weights and static shapes; on a GPU also with CUDA graphs and max-autotune."""
    torch.compiler.reset()
    options: dict[str, str | int | bool | Callable[..., object]] = {"freezing": True}
    if example[0].is_cuda:
        options |= torch._inductor.list_mode_options("max-autotune")
    compiled = torch.compile(copy.deepcopy(module).to(dtype), fullgraph=True, dynamic=False, options=options)
    return _build_sequential_runner(compiled, reuses_output=True)


def build_onnx_runner(module: nn.Module, example: Inputs, *, quantize: bool) -> ChunkRunner:
    """With `quantize`, matrix products use dynamic int8 quantization."""
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = ONNX_RUNTIME_ERROR_SEVERITY
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "model.onnx"
        path.write_bytes(_export_onnx(module, example))
        if quantize:
            with _suppress_warnings():
                quantize_dynamic(path, path, ["MatMul", "Gemm"], per_channel=True)
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    input_names = [session_input.name for session_input in session.get_inputs()]

    def run_session(*inputs: Tensor) -> Tensor:
        arrays = {name: tensor.numpy() for name, tensor in zip(input_names, inputs, strict=True)}
        return torch.from_numpy(session.run(None, arrays)[0])

    return _build_sequential_runner(run_session)


def build_openvino_latency_runner(dtype: torch.dtype, module: nn.Module, example: Inputs) -> ChunkRunner:
    request = _compile_openvino_model(module, example, dtype, "LATENCY").create_infer_request()

    def run_request(*inputs: Tensor) -> Tensor:
        return torch.from_numpy(request.infer([tensor.numpy() for tensor in inputs], share_inputs=True)[0])

    return _build_sequential_runner(run_request)


def build_openvino_throughput_runner(dtype: torch.dtype, module: nn.Module, example: Inputs) -> ChunkRunner:
    """Runs the chunks of a batch concurrently, with one stream per thread."""
    model = _compile_openvino_model(module, example, dtype, "THROUGHPUT")
    from openvino import AsyncInferQueue

    queue = AsyncInferQueue(model)
    queue.set_callback(lambda request, destination: np.copyto(destination, request.get_output_tensor().data))

    def run_chunks(chunks: list[Inputs]) -> object:
        if len(chunks) == 1:
            raise RunnerUnavailableError("for batches only")
        outputs = np.empty((len(chunks), *model.output().shape), np.float32)
        for chunk, destination in zip(chunks, outputs, strict=True):
            queue.start_async([tensor.numpy() for tensor in chunk], destination, share_inputs=True)
        queue.wait_all()
        return outputs

    return run_chunks


def _build_sequential_runner(function: Callable[..., Tensor], *, reuses_output: bool = False) -> ChunkRunner:
    """`reuses_output` means that each call of `function` may overwrite the previous call's output."""

    @torch.inference_mode()
    def run_chunks(chunks: list[Inputs]) -> Tensor:
        if len(chunks) == 1:
            return function(*chunks[0])
        outputs = (function(*chunk) for chunk in chunks)
        return torch.cat([output.clone() if reuses_output else output for output in outputs])

    return run_chunks


def _export_onnx(module: nn.Module, example: Inputs) -> bytes:
    exports = _onnx_exports.setdefault(module, {})
    shapes = tuple(tensor.shape for tensor in example)
    if shapes not in exports:
        with _suppress_warnings():
            program = torch.onnx.export(module, example, verbose=False)
        assert program is not None
        proto = program.model_proto
        del proto.graph.value_info[:]  # the quantizer rewrites Gemm and then rejects the recorded shapes
        exports[shapes] = proto.SerializeToString()
    return exports[shapes]


def _compile_openvino_model(
    module: nn.Module, example: Inputs, dtype: torch.dtype, performance_hint: Literal["LATENCY", "THROUGHPUT"]
) -> "openvino.CompiledModel":
    # Without this package, OpenVINO's converter sends no usage reports.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    with _suppress_warnings(), torch.no_grad():
        program = torch.export.export(module, example)
        model = openvino.convert_model(program, input=[tensor.shape for tensor in example])
    properties = {
        "PERFORMANCE_HINT": performance_hint,
        "INFERENCE_PRECISION_HINT": "bf16" if dtype == torch.bfloat16 else "f32",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_CPU_PINNING": False,  # it would pin the calling thread for the other runners too
    }
    if performance_hint == "THROUGHPUT":
        properties["NUM_STREAMS"] = torch.get_num_threads()
    return openvino.compile_model(model, "CPU", properties)


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
