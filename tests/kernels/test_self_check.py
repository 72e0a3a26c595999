"""The known-answer checks, with injected faults. Without a GPU, they run on the CPU and Triton's interpreter."""

import pytest
import torch
from helpers import BACKEND_RMSE_TOLERANCE, DEVICE, compute_max_rmse, get_backend_device, needs_gpu

import radioformer_fast as rf
from radioformer_fast.inference import estimator, estimator_check
from radioformer_fast.kernels import attention, attention_check, backends, extension, sample_points, self_check
from radioformer_fast.kernels.ops import points
from radioformer_fast.models.serialization import PRETRAINED_WEIGHTS
from radioformer_fast.utils import cuda_graphs
from radioformer_fast.utils.device import resolve_device

pytestmark = pytest.mark.filterwarnings("error:radioformer-fast is falling back")


@pytest.fixture
def device(monkeypatch):
    """A device where `auto` means Triton, and no check has run."""
    get_backend_device("triton")
    monkeypatch.delenv("RADIOFORMER_SELF_CHECK", raising=False)
    monkeypatch.setattr(self_check, "passed", set())
    monkeypatch.setattr(self_check, "failures", {})
    monkeypatch.setattr(self_check, "CHECKED_DEVICE_TYPES", {DEVICE.type})
    monkeypatch.setattr(backends, "get_default_backend", lambda _: "triton")
    estimator._load_cached_model.cache_clear()
    yield resolve_device(DEVICE)
    estimator._load_cached_model.cache_clear()


@pytest.fixture
def reference_modules(monkeypatch):
    """Leaves the model of a Triton runner unfused, because the interpreter takes seconds per map."""
    monkeypatch.setattr("radioformer_fast.inference.fused.gpu.fuse_modules", lambda _: None)
    monkeypatch.setattr("radioformer_fast.models.serialization.set_attention_backend", lambda *_: None)


def freeze_replays(monkeypatch):
    """Makes each replay return the result of the capture, as if the graph did not read its input buffers."""

    def capture(self, function):
        result = function()
        return lambda: result

    monkeypatch.setattr(cuda_graphs.CudaGraphCache, "capture", capture)


def raise_launch_error(*_, **__):
    raise RuntimeError("injected launch error")


def make_attention_inputs(device, dtype=torch.float32):
    q, k, v = torch.randn(3, 7, 1, 32, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    cu_seqlens = torch.tensor([0, 3, 7], dtype=torch.int32, device=device)
    return q, k, v, cu_seqlens, cu_seqlens, 4, 4


def call_twice_with_one_warning(function, message):
    """Returns both results, and asserts that exactly one call warned about the self-check."""
    with pytest.warns(RuntimeWarning, match=message) as records:
        results = [function() for _ in range(2)]
    assert sum("self-check" in str(record.message) for record in records) == 1
    return results


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=needs_gpu)], ids=str
)
def test_attention_is_checked_once(device, dtype, monkeypatch):
    q, *other_arguments = make_attention_inputs(device, dtype)
    with torch.autocast(device.type, torch.bfloat16):
        attention(q.requires_grad_(), *other_arguments)
    assert self_check.get_status(attention_check.SUBJECT, device) == "passed"
    monkeypatch.setattr(attention_check, "check_attention", raise_launch_error)
    assert "EagerAttention" in attention(q, *other_arguments).grad_fn.name()


def test_attention_check_passes_without_grad_mode(device):
    """The check of a network that is not fused calls it under `torch.no_grad`."""
    config = attention_check.AttentionConfig(torch.float32, head_count=1, differentiable=False)
    with torch.no_grad():
        attention_check.check_attention(config, device)


@pytest.mark.parametrize(
    ("fault", "message"),
    [("exception", "injected launch error"), ("gradient", "dk in call 1"), ("replay", "out in call 3")],
)
def test_faulty_attention_falls_back_or_raises(device, fault, message, monkeypatch):
    from radioformer_fast.kernels.gpu import attention as gpu_attention
    from radioformer_fast.kernels.gpu import attention_backward

    launch = attention_backward.launch

    def launch_with_wrong_gradient(tensors, *other_arguments):
        launch(tensors, *other_arguments)
        *_, dk, _dv = tensors
        dk.mul_(1.1)

    if fault == "replay":
        freeze_replays(monkeypatch)
    elif fault == "gradient":
        monkeypatch.setattr(attention_backward, "launch", launch_with_wrong_gradient)
    else:
        monkeypatch.setattr(gpu_attention, "launch", raise_launch_error)
    inputs = make_attention_inputs(device)
    inputs[0].requires_grad_()
    expected = attention(*inputs, backend="reference")
    for actual in call_twice_with_one_warning(lambda: attention(*inputs), message):
        assert actual.equal(expected)
    assert backends.select_training_backend("auto", device) == "reference"
    with pytest.raises(RuntimeError, match=message):
        attention(*inputs, backend="triton")


def test_check_is_skipped_while_tracing_or_disabled(device, monkeypatch):
    monkeypatch.setattr(attention_check, "check_attention", raise_launch_error)
    inputs = make_attention_inputs(device)
    torch.compiler.reset()
    torch.compile(attention, fullgraph=True, backend="eager")(*inputs)
    with monkeypatch.context() as patch:
        patch.setenv("RADIOFORMER_SELF_CHECK", "0")
        attention(*inputs)
    assert self_check.get_status(attention_check.SUBJECT, device) == "not run"
    with pytest.raises(RuntimeError, match="injected launch error"):
        attention(*inputs, backend="triton")


@needs_gpu
def test_check_is_skipped_during_graph_capture(device):
    buildings = torch.zeros(1, 8, 8, dtype=torch.bool, device=device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = sample_points(buildings, 4, check=False)
    graph.replay()
    assert self_check.get_status(extension.SUBJECT, device) == "not run"
    assert actual.equal(sample_points(buildings, 4))
    assert self_check.get_status(extension.SUBJECT, device) == "passed"


def test_extension_check_passes_in_any_torch_mode(device):
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode(), torch.autocast(device.type, torch.bfloat16):
            assert extension.should_use_extension("auto", torch.empty(1, device=device))
    finally:
        torch.set_default_dtype(torch.float32)
    assert self_check.get_status(extension.SUBJECT, device) == "passed"


@pytest.mark.parametrize(("fault", "message"), [("exception", "injected launch error"), ("replay", "in call 3")])
def test_faulty_extension_falls_back_or_raises(device, fault, message, monkeypatch):
    if fault == "replay":
        freeze_replays(monkeypatch)
    else:
        monkeypatch.setattr(points, "_gather", raise_launch_error)
    buildings = torch.zeros(1, 8, 8, device=device)
    expected = sample_points(buildings, 4, backend="reference")
    for actual in call_twice_with_one_warning(lambda: sample_points(buildings, 4), message):
        assert actual.equal(expected)
    with pytest.raises(RuntimeError, match=message):
        sample_points(buildings, 4, backend=device.type)


@needs_gpu
@pytest.mark.parametrize("model", PRETRAINED_WEIGHTS)
def test_fused_network_passes_check(device, model):
    assert rf.Estimator(model).backend == "triton"
    assert self_check.get_status(estimator_check.get_subject(PRETRAINED_WEIGHTS[model]), device) == "passed"


def test_stale_replay_disqualifies_network(device, reference_modules, monkeypatch, default_scene, reference_estimator):
    freeze_replays(monkeypatch)
    first, second = call_twice_with_one_warning(lambda: rf.Estimator("paper"), "the map in call 3")
    assert first.backend == second.backend == "reference"
    actual = first(*default_scene.inputs)
    expected = reference_estimator(*default_scene.inputs)
    assert compute_max_rmse(actual, expected) < BACKEND_RMSE_TOLERANCE
    with pytest.raises(RuntimeError, match="the map in call 3"):
        rf.Estimator("paper", backend="triton")


def test_failing_kernel_disqualifies_guided_network(device, monkeypatch):
    monkeypatch.setattr("radioformer_fast.kernels.gpu.launch.launch_kernel", raise_launch_error)
    first, second = call_twice_with_one_warning(rf.Estimator, "injected launch error")
    assert first.backend == second.backend == "reference"


def test_network_check_runs_fused_modules(device, monkeypatch):
    """Unlike a fault in `launch_kernel`, this one is missed by a check that runs only the attention kernels."""
    monkeypatch.setattr("radioformer_fast.inference.fused.gpu.apply_window_linear", raise_launch_error)
    with pytest.raises(RuntimeError, match="injected launch error"):
        rf.Estimator("paper", backend="triton")


def test_wrong_tokens_disqualify_guided_network(device, reference_modules, monkeypatch):
    def inject_fault(model):
        # The decoder's layer norm cancels this factor, so only the comparison of the tokens detects it.
        model.fusion_block.register_forward_hook(lambda _module, _inputs, tokens: tokens * 1.1)

    monkeypatch.setattr("radioformer_fast.inference.fused.gpu.fuse_modules", inject_fault)
    with pytest.raises(RuntimeError, match="the decoder's input differs"):
        rf.Estimator(backend="triton")


def test_invalid_weights_file_does_not_disqualify_backend(device, tmp_path):
    weights_path = tmp_path / "weights.safetensors"
    weights_path.write_bytes(b"invalid")
    with pytest.raises(ValueError, match="weights"):
        rf.Estimator(weights_path)
    assert not self_check.failures


@pytest.mark.slow
def test_info_command_prints_each_status(device, reference_modules, monkeypatch, run_cli):
    monkeypatch.setattr(attention_check, "check_attention", raise_launch_error)
    lines = run_cli("info").splitlines()
    assert "self-check of Triton attention: failed: RuntimeError: injected launch error" in lines
    assert "triton: unavailable: it failed a self-check" in lines
    assert sum(line.endswith(": passed") for line in lines) == 3


def test_xformers_unavailable_reason_includes_mslk_install_command(monkeypatch):
    monkeypatch.setattr(backends, "_get_import_failure", lambda *_: "no attention")
    monkeypatch.setattr(backends.importlib.util, "find_spec", lambda _: True)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    reason = backends.get_unavailable_reason("xformers", torch.device("cpu"))
    assert "pip install -U mslk --index-url https://download.pytorch.org/whl/cu130" in reason
