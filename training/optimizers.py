"""Muon, and the optimizers and learning-rate schedule of each training method."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from .config import TrainConfig

MUON_MOMENTUM = 0.95
MUON_UPDATE_RMS = 0.2  # that of a typical AdamW update, so that both use one learning rate
MUON_WEIGHT_DECAY = 0.05
MIN_MUON_DIMENSION = 16  # a matrix with fewer rows or columns goes to AdamW
NEWTON_SCHULZ_STEP_COUNT = 5
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # of X, (X Xᵀ) X and (X Xᵀ)² X

WARMUP_STEP_COUNT = 100
MAX_WARMUP_FRACTION = 0.25  # of the run
DECAY_FRACTION = 0.7


class Muon(Optimizer):
    """Muon (Jordan et al., 2024): Nesterov momentum, with each matrix's update made nearly orthogonal.

    Its steps are those of `torch.optim.Muon(adjust_lr_fn="match_rms_adamw")`, which reads its learning rate on the
    host and updates one matrix at a time. This one takes `lr` as a tensor and batches equal shapes, for CUDA graphs.
    A convolution's weight is flattened to (outputs, inputs). `dtype` is that of the orthogonalization.
    """

    def __init__(self, matrices: Iterable[Tensor], lr: Tensor, weight_decay: float, dtype: torch.dtype) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay})
        self.dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        matrices_by_shape = defaultdict(list)
        for matrix in group["params"]:
            matrices_by_shape[matrix.shape].append(matrix)
            if not self.state[matrix]:
                self.state[matrix]["momentum_buffer"] = torch.zeros_like(matrix)
        for shape, matrices in matrices_by_shape.items():
            gradients = [matrix.grad for matrix in matrices]
            momenta = [self.state[matrix]["momentum_buffer"] for matrix in matrices]
            torch._foreach_lerp_(momenta, gradients, 1 - MUON_MOMENTUM)
            directions = torch.stack(torch._foreach_lerp(gradients, momenta, MUON_MOMENTUM)).flatten(2).to(self.dtype)
            step_size = group["lr"] * MUON_UPDATE_RMS * max(directions.shape[1:]) ** 0.5
            updates = orthogonalize_matrices(directions).float() * step_size
            torch._foreach_mul_(matrices, 1 - group["lr"] * group["weight_decay"])
            torch._foreach_sub_(matrices, updates.view(-1, *shape).unbind())


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Brings the singular values of `matrices`, (n, rows, columns), near 1 by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize_matrices(matrices.mT.contiguous()).mT.contiguous()
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    matrices = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(NEWTON_SCHULZ_STEP_COUNT):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=linear)
    return matrices


def _build_adamw(
    parameters: Iterable[Tensor], learning_rate: Tensor, betas: tuple[float, float], eps: float, weight_decay: float
) -> Optimizer:
    capturable = learning_rate.is_cuda
    return torch.optim.AdamW(parameters, learning_rate, betas, eps, weight_decay, fused=True, capturable=capturable)


def build_adamw_optimizers(
    parameters: Mapping[str, Tensor], _boundary_names: Collection[str], learning_rate: Tensor, _dtype: torch.dtype
) -> list[Optimizer]:
    """One AdamW for all `parameters`, as in the paper."""
    return [_build_adamw(parameters.values(), learning_rate, betas=(0.9, 0.999), eps=1e-8, weight_decay=1e-4)]


def build_muon_optimizers(
    parameters: Mapping[str, Tensor], boundary_names: Collection[str], learning_rate: Tensor, dtype: torch.dtype
) -> list[Optimizer]:
    """Muon in `dtype` for the hidden matrices, and AdamW for vectors, thin matrices and `boundary_names`."""
    muon_parameters = []
    adamw_parameters = []
    for name, parameter in parameters.items():
        is_matrix = parameter.ndim >= 2 and min(len(parameter), parameter[0].numel()) >= MIN_MUON_DIMENSION
        if is_matrix and name not in boundary_names:
            muon_parameters.append(parameter)
        else:
            adamw_parameters.append(parameter)
    optimizers: list[Optimizer] = []
    if muon_parameters:
        optimizers.append(Muon(muon_parameters, learning_rate, MUON_WEIGHT_DECAY, dtype))
    if adamw_parameters:
        optimizers.append(
            _build_adamw(adamw_parameters, learning_rate, betas=(0.9, 0.99), eps=1e-12, weight_decay=0.01)
        )
    return optimizers


def get_cosine_learning_rate(config: TrainConfig, _step: int, completed_fraction: float) -> float:
    return config.rate * (1 + math.cos(math.pi * completed_fraction)) / 2


def get_trapezoid_learning_rate(config: TrainConfig, step: int, completed_fraction: float) -> float:
    """A linear warm-up, a plateau, and a linear decay over the last DECAY_FRACTION of the run."""
    run_fraction = completed_fraction if config.minutes else (step + 1) / config.steps
    warmup_factor = max((step + 1) / WARMUP_STEP_COUNT, run_fraction / MAX_WARMUP_FRACTION)
    return config.rate * min(warmup_factor, 1, (1 - completed_fraction) / DECAY_FRACTION)


class MethodSpec(NamedTuple):
    """What a value of `TrainConfig.method` selects."""

    # Takes the parameters by name, the names of the input and output layers' parameters, the learning rate and a dtype.
    build_optimizers: Callable[[Mapping[str, Tensor], Collection[str], Tensor, torch.dtype], list[Optimizer]]
    get_learning_rate: Callable[[TrainConfig, int, float], float]  # takes the step and the completed fraction
    max_gradient_norm: float | None
    allows_extensions: bool  # augmentation of stored maps and the localization losses, if the model supports them


METHOD_SPECS = {
    "ours": MethodSpec(build_muon_optimizers, get_trapezoid_learning_rate, 0.02, allows_extensions=True),
    "paper": MethodSpec(build_adamw_optimizers, get_cosine_learning_rate, None, allows_extensions=False),
}
