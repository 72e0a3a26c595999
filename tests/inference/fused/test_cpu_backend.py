"""The fused C++ modules against the reference modules, on every instruction set."""

import copy

import numpy as np
import pytest
import torch
from helpers import BACKEND_RMSE_TOLERANCE, compute_max_rmse, make_paper_estimator, make_scene

import radioformer_fast as rf
from radioformer_fast.bench.suites.modules import MODULE_PATHS, capture_module_calls
from radioformer_fast.inference.fused import cpu as fused_cpu
from radioformer_fast.models.radioformer import RadioFormer
from radioformer_fast.training.data.workloads import make_workload


@pytest.mark.parametrize("reading_count", [1, 2, 5, 9, 13, 17, 100, 1000])
def test_fused_maps_match_the_reference(isa, reference_estimator, reading_count, nan_filled_allocations):
    batch = list(zip(*(make_scene(seed, reading_count).inputs for seed in range(3)), strict=True))
    actual = make_paper_estimator("cpu")(*batch)
    expected = reference_estimator(*batch)
    assert compute_max_rmse(actual, expected) < BACKEND_RMSE_TOLERANCE


@pytest.mark.parametrize("building_fraction", [0, 0.5, 1])
def test_random_building_masks_match_the_reference(
    isa, reference_estimator, default_scene, building_fraction, nan_filled_allocations
):
    building_mask = np.random.default_rng(0).random((256, 256)) < building_fraction
    building_mask[tuple(default_scene.points.T)] = False
    actual = make_paper_estimator("cpu")(building_mask, default_scene.points, default_scene.values)
    expected = reference_estimator(building_mask, default_scene.points, default_scene.values)
    assert compute_max_rmse(actual, expected) < BACKEND_RMSE_TOLERANCE


def test_each_int16_module_matches_its_reference(isa, nan_filled_allocations):
    reference_model = rf.load_model("paper", backend="reference").requires_grad_(False)
    fused_model = copy.deepcopy(reference_model)
    fused_model.metadata = {}
    fused_cpu.fuse_modules(fused_model)
    inputs = make_workload(2, 9).to_padded_inputs()
    fused_calls = capture_module_calls(fused_model, *inputs)
    reference_calls = capture_module_calls(reference_model, *inputs)
    for name in MODULE_PATHS:
        actual = fused_calls[name]()
        expected = reference_calls[name]()
        assert (actual - expected).norm() < 2e-3 * expected.norm(), name


@pytest.mark.parametrize("reading_count", [9, 100])
def test_maps_do_not_depend_on_the_thread_count(reading_count):
    original_thread_count = torch.get_num_threads()
    maps = []
    try:
        for thread_count in (1, 2, 3, 7):
            torch.set_num_threads(thread_count)
            maps.append(make_paper_estimator("cpu")(*make_scene(0, reading_count).inputs).values)
    finally:
        torch.set_num_threads(original_thread_count)
    expected, *other_maps = maps
    for actual in other_maps:
        assert np.array_equal(actual, expected)


def test_unknown_instruction_set_is_rejected(monkeypatch):
    monkeypatch.setenv("RADIOFORMER_ISA", "sse")
    with pytest.raises(ValueError, match="RADIOFORMER_ISA must be one of"):
        make_paper_estimator("cpu")


def test_fuse_modules_rejects_another_embedding_dimension():
    with pytest.raises(ValueError, match="compiled for embed_dim=192, but the model has embed_dim=96"):
        fused_cpu.fuse_modules(RadioFormer(width=96))
