"""Inputs and metrics that several test files share."""

import functools
import os
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import radioformer_fast as rf
from radioformer_fast.kernels import backends, gather_points, sample_points
from radioformer_fast.training.data.workloads import simulate_city

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if HAS_GPU else "cpu")
BACKEND_RMSE_TOLERANCE = 0.002  # between any backend's map and the reference's
# These wait for a GPU or copy a host constant, and so break a CUDA graph.
HOST_OPERATIONS = {
    "_local_scalar_dense",
    "nonzero",
    "masked_select",
    "equal",
    "lift_fresh",
    "_linalg_check_errors",
    "_unique2",
    "unique_consecutive",
    "repeat_interleave",
    "cholesky_solve",
}
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")


class Scene(NamedTuple):
    buildings: np.ndarray
    points: np.ndarray
    values: np.ndarray
    truth: np.ndarray

    @property
    def inputs(self):
        return self[:3]


@functools.cache
def make_scene(seed, k=9):
    buildings, truth = simulate_city(seed)
    points = sample_points(buildings[None], k, seed=seed + 100)
    return Scene(*(x.numpy() for x in (buildings, points[0], gather_points(truth[None], points)[0], truth)))


def compute_max_rmse(actual, expected):
    """The largest RMSE of any one map."""
    actual = np.asarray(actual)
    expected = np.asarray(expected)
    assert actual.shape == expected.shape
    return np.sqrt(np.square(actual - expected).mean((-2, -1))).max()


def get_backend_device(backend):
    """Skips the test if the backend cannot run here."""
    device = torch.device("cpu") if backend == "cpu" else DEVICE
    if reason := backends.get_unavailable_reason(backend, device):
        pytest.skip(f"{backend}: {reason}")
    return device


def make_paper_estimator(backend, **options):
    return rf.Estimator("paper", device=get_backend_device(backend), backend=backend, **options)


class OperationRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        self.calls.append((function, arguments))
        return function(*arguments, **(options or {}))

    def get_names(self):
        """The names of the dispatched operations. Indexing with a boolean mask counts as `nonzero`."""
        names = set()
        for function, arguments in self.calls:
            is_indexing = function.__name__.startswith("index") and isinstance(arguments[1], list | tuple)
            has_mask = is_indexing and any(index is not None and index.dtype == torch.bool for index in arguments[1])
            names.add("nonzero" if has_mask else function.__name__.split(".")[0])
        return names


def record_host_operations(call):
    """The members of HOST_OPERATIONS that `call` dispatches."""
    with OperationRecorder() as recorder:
        call()
    assert recorder.calls
    return recorder.get_names() & HOST_OPERATIONS


def get_compiler_environment():
    return {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
