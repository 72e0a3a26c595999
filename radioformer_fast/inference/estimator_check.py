"""Selecting an `Estimator`'s backend, with a known-answer check of the fused Triton network."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from radioformer_fast.kernels import attention_check, backends, self_check
from radioformer_fast.kernels.varlen import VarlenLayout
from radioformer_fast.models.radioformer import MAP_SIZE, PATCH_COUNT

from .model_loading import LoadedModel, WeightsSnapshot, load_reference_network
from .runners import CudaGraphRunner, EagerRunner

MAX_RMSE = 0.005  # in gray; the backends agree within 0.002 on the pretrained weights
TOKEN_TOLERANCE = 0.02  # RMSE relative to the RMS
CALLER_STACK_LEVEL = 4  # from `select_backend` to the caller of `Estimator`


class _CheckInputs(NamedTuple):
    """The arguments of `EagerRunner.estimate_gray` for one map."""

    building_mask: Tensor
    readings: Tensor
    lengths: list[int]


def select_backend(
    backend: str,
    weights: Path | WeightsSnapshot,
    device: torch.device,
    load_for_backend: Callable[[str], LoadedModel],
) -> str:
    """Resolves `backend` for `weights` on `device`. `load_for_backend` builds their runner on a named backend."""
    selected = backends.resolve_backend(backend, device)
    if backend == "auto" and selected == "reference":
        reason = backends.get_unavailable_reason(backends.get_default_backend(device), device)
        message = f"radioformer-fast is running on its slow reference backend: {reason}"
        warnings.warn(message, stacklevel=CALLER_STACK_LEVEL)
    if selected != "triton":
        return selected
    subject = get_subject(weights)
    # Loaded outside the check: an invalid weights file is the caller's error, not a failure of the backend.
    reference = load_reference_network(weights) if self_check.is_pending(subject, device) else None

    def run_check() -> None:
        _check_model(load_for_backend(selected), reference or load_reference_network(weights))

    has_passed = self_check.verify_subject(subject, device, run_check, required=backend != "auto")
    return selected if has_passed else "reference"


def get_subject(weights: Path | WeightsSnapshot) -> str:
    """Returns the name under which `self_check` records the result for `weights`."""
    return f"Triton network of {weights.name}"


@torch.no_grad()
def _check_model(loaded: LoadedModel, reference: nn.Module) -> None:
    """Raises if the runner of `loaded` disagrees with the `reference` network on the CPU."""
    runner = loaded.runner
    reference_radioformer = loaded.spec.get_fusable_module(reference) if loaded.supports_fusion else None
    if reference_radioformer is None:  # an unfused network uses Triton for its attention only
        config = attention_check.AttentionConfig(torch.float32, differentiable=False)
        attention_check.check_attention(config, runner.device)
        return
    reference_runner = EagerRunner(
        reference_radioformer, torch.device("cpu"), "reference", classifies_walls=runner.classifies_walls
    )
    input_sets = [_make_inputs(seed) for seed in range(2)]
    _compare_maps(runner, reference_runner, input_sets)
    if not isinstance(runner, CudaGraphRunner):
        # In the guided model the decoder's output is a small correction, which can hide an error in the tokens.
        _compare_tokens(runner, reference_runner, input_sets[0])


def _compare_maps(runner: EagerRunner, reference_runner: EagerRunner, input_sets: list[_CheckInputs]) -> None:
    """Makes three calls of one shape, so that a CUDA graph is warmed up, captured, and replayed on changed inputs."""
    expected = [reference_runner.estimate_gray(*inputs) for inputs in input_sets]
    for call_index, set_index in enumerate(self_check.INPUT_SEQUENCE):
        actual = runner.estimate_gray(*input_sets[set_index])
        self_check.raise_if_mismatched(f"the map in call {call_index + 1}", actual, expected[set_index], MAX_RMSE)


def _compare_tokens(runner: EagerRunner, reference_runner: EagerRunner, inputs: _CheckInputs) -> None:
    expected = _compute_tokens(reference_runner, inputs)
    actual = _compute_tokens(runner, inputs)
    max_rmse = TOKEN_TOLERANCE * self_check.compute_rms(expected)
    self_check.raise_if_mismatched("the decoder's input", actual, expected, max_rmse)


def _compute_tokens(runner: EagerRunner, inputs: _CheckInputs) -> Tensor:
    """Returns the decoder's input for one map, (PATCH_COUNT, EMBED_DIM)."""
    features = runner.encode_buildings(inputs.building_mask)
    readings = runner.upload_tensor(inputs.readings)
    patches = runner.model.run_point_stream(features, readings, VarlenLayout(1, inputs.lengths[0]))
    return runner.model.fusion_block(patches, VarlenLayout(1, PATCH_COUNT))


def _make_inputs(seed: int) -> _CheckInputs:
    """Returns a grid of buildings, and readings in its streets that decay with the distance from a transmitter."""
    block_period = 64
    street_width = 24 + 12 * seed
    is_block = torch.arange(MAP_SIZE) % block_period >= street_width
    building_mask = (is_block[:, None] & is_block)[None].to(torch.uint8)
    street_centers = torch.tensor([10, 138, 202], dtype=torch.float32)
    points = torch.cartesian_prod(street_centers, street_centers)[2 * seed :]
    transmitter_coordinate = 76 + block_period * seed
    distances = (points - transmitter_coordinate).norm(dim=1, keepdim=True)
    values = 0.9 + 0.2 * seed - 0.3 * (distances + 10).log10()
    return _CheckInputs(building_mask, torch.cat([points, values], 1), [len(points)])
