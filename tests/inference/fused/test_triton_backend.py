"""The fused Triton modules: their results, and that they compile within each architecture's shared memory."""

import csv
import json
import subprocess
import sys

import pytest
import torch
from helpers import (
    BACKEND_RMSE_TOLERANCE,
    compute_max_rmse,
    get_backend_device,
    get_compiler_environment,
    make_paper_estimator,
    make_scene,
    needs_gpu,
)

import radioformer_fast as rf
from radioformer_fast.bench.suites.modules import MODULE_PATHS, capture_module_calls
from radioformer_fast.inference.runners import CudaGraphRunner
from radioformer_fast.kernels.varlen import pack_sequences
from radioformer_fast.models.radioformer import BuildingFeatures, RadioFormer
from radioformer_fast.training.data.workloads import make_workload

launch = pytest.importorskip("radioformer_fast.kernels.gpu.launch", reason="needs Triton")
fused_gpu = pytest.importorskip("radioformer_fast.inference.fused.gpu", reason="needs Triton")

SHARED_MEMORY_KIB = {"sm_80": 163, "sm_89": 99, "sm_90": 227}
MAX_REGISTER_COUNT = 255


@pytest.fixture(scope="module")
def device():
    return get_backend_device("triton")


@pytest.fixture(scope="module")
def reference_model(device):
    return rf.load_model("paper", device=device, backend="reference").requires_grad_(False)


@pytest.fixture
def fused_model():
    return make_paper_estimator("triton").runner.model


def make_padded_inputs(map_count, reading_count, device):
    return [tensor.to(device) for tensor in make_workload(map_count, reading_count).to_padded_inputs()]


def assert_close(actual, expected, name=""):
    assert (actual - expected).norm() < 3e-3 * expected.norm(), name


def test_fused_model_overrides_methods_in_subclass(fused_model):
    assert type(fused_model) is fused_gpu.FusedRadioFormer
    assert not vars(fused_model).keys() & vars(RadioFormer).keys()


def test_fuse_modules_rejects_subclass(fused_model):
    with pytest.raises(TypeError, match="exactly a RadioFormer, got FusedRadioFormer"):
        fused_gpu.fuse_modules(fused_model)


@pytest.mark.slow
@pytest.mark.sanitize
def test_fused_modules_match_reference(device, reference_model, fused_model, nan_filled_allocations):
    inputs = make_padded_inputs(1, 20, device)
    fused_calls = capture_module_calls(fused_model, *inputs)
    reference_calls = capture_module_calls(reference_model, *inputs)
    for name in MODULE_PATHS:
        assert_close(fused_calls[name](), reference_calls[name](), name)


@pytest.mark.parametrize(("city_count", "reading_counts"), [(1, [1]), (3, [9, 16, 2]), (1, [5, 9]), (2, [40, 3])])
@pytest.mark.slow
@pytest.mark.sanitize
def test_point_stream_matches_reference(
    device, reference_model, fused_model, city_count, reading_counts, nan_filled_allocations, monkeypatch
):
    monkeypatch.setattr(fused_gpu, "MIN_POINT_STREAM_MAP_COUNT", 1)
    buildings, points, values = make_padded_inputs(len(reading_counts), max(reading_counts), device)
    padded_readings = torch.cat([points, values[..., None]], -1)
    readings, layout = pack_sequences(padded_readings, torch.tensor(reading_counts, device=device))
    features = reference_model.encode_buildings(buildings[:city_count])
    fp16_features = features._replace(key_values=features.key_values.half())
    actual = fused_model.run_point_stream(fp16_features, readings, layout)
    expected = reference_model.run_point_stream(features, readings, layout)
    assert_close(actual, expected)


@pytest.mark.parametrize(("size_class", "reading_count"), [("small", 9), ("medium", 30), ("large", 9), ("large", 130)])
@pytest.mark.slow
@pytest.mark.sanitize
@pytest.mark.usefixtures("large_interpreter_tiles")
def test_fused_map_matches_reference_in_each_size_class(
    device, fused_model, reference_estimator, size_class, reading_count, nan_filled_allocations, monkeypatch
):
    for module_name in ("block", "linear", "decoder"):
        monkeypatch.setattr(f"radioformer_fast.kernels.gpu.{module_name}.get_size_class", lambda _: size_class)
    scene = make_scene(2, reading_count)
    buildings, points, values = (torch.from_numpy(array)[None].to(device) for array in scene.inputs)
    # The model is called directly, because a CUDA graph that was captured earlier would ignore the patch.
    actual = fused_model(buildings.byte(), points, values)[0].cpu()
    expected = reference_estimator(*scene.inputs)
    assert compute_max_rmse(actual, expected) < BACKEND_RMSE_TOLERANCE


@pytest.mark.slow
def test_graph_buffers_do_not_leak_between_calls(reference_model, reference_estimator):
    """Runs `CudaGraphRunner` on the reference model, which is much faster than Triton's interpreter."""
    estimator = make_paper_estimator("reference")
    estimator.engine.runner = CudaGraphRunner(reference_model, estimator.device, "reference", classifies_walls=True)
    sites = [estimator.prepare(make_scene(seed).buildings) for seed in range(2)]
    batches = [[9], [5], [9], [16, 1, 7], [2, 2, 2], [3, 3, 3, 3], [40], [33]] * 2
    results = []  # compared after the last call, which detects a result that a later call overwrote
    for call_index, reading_counts in enumerate(batches):
        seed = call_index % 2
        scenes = [make_scene(seed, reading_count) for reading_count in reading_counts]
        buildings, points, values = zip(*(scene.inputs for scene in scenes), strict=True)
        actual = sites[seed](points, values) if call_index % 3 else estimator(buildings, points, values)
        results.append((actual, reference_estimator(buildings, points, values)))
    assert isinstance(sites[0].prepared, BuildingFeatures)
    assert max(compute_max_rmse(actual, expected) for actual, expected in results) < 1e-3


@pytest.mark.slow
@pytest.mark.host_only
def test_kernels_compile_for_each_architecture(tmp_path):
    output_path = tmp_path / "resources.csv"
    command = [sys.executable, "-m", "radioformer_fast", "bench", "--resources", "-o", output_path]
    subprocess.run(command, check=True, env=get_compiler_environment())
    with output_path.open() as file:
        all_rows = list(csv.DictReader(file))
    expected_cases = set(json.loads(launch.TILES_FILE.read_text())["default"])
    for architecture, shared_memory_kib in SHARED_MEMORY_KIB.items():
        rows = [row for row in all_rows if row["architecture"] == architecture]
        assert {row["case"] for row in rows} == expected_cases
        assert max(int(row["shared_bytes"]) for row in rows) <= shared_memory_kib * 1024
        assert all(0 < int(row["registers"]) <= MAX_REGISTER_COUNT for row in rows)
    assert {row["architecture"] for row in all_rows if row["wgmma"] == "True"} == {"sm_90"}


@needs_gpu
@pytest.mark.parametrize("backend", ["triton", "flash", "xformers"])
@pytest.mark.parametrize("reading_counts", [[1], [9], [1000], [9, 100, 3], [9] * 300], ids=len)
def test_replayed_maps_match_reference(reference_estimator, backend, reading_counts):
    estimator = make_paper_estimator(backend)
    results = []
    for call_index in range(3):  # the warm-up, the capture and a replay
        scenes = [make_scene((index + call_index) % 5, count) for index, count in enumerate(reading_counts)]
        batch = list(zip(*(scene.inputs for scene in scenes), strict=True))
        cuda_batch = [[torch.from_numpy(array).cuda() for array in arrays] for arrays in batch]
        results.append((estimator(*cuda_batch), batch))
    for actual, batch in results:
        assert compute_max_rmse(actual, reference_estimator(*batch)) < BACKEND_RMSE_TOLERANCE


@needs_gpu
def test_unchecked_call_does_not_synchronize(default_scene, reference_estimator):
    estimator = make_paper_estimator("triton", check=False)
    buildings, points, values = (torch.from_numpy(array).cuda() for array in default_scene.inputs)
    for _ in range(2):  # the warm-up and the capture
        estimator(buildings, points, values)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = estimator(buildings, points[:5], values[:5])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    expected = reference_estimator(default_scene.buildings, default_scene.points[:5], default_scene.values[:5])
    assert actual.values.is_cuda
    assert compute_max_rmse(actual, expected) < BACKEND_RMSE_TOLERANCE
