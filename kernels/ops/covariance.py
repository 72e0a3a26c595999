"""Solves batches of kriging systems without synchronizing with the host."""

import torch
from torch import Tensor

from radioformer_fast.kernels import extension
from radioformer_fast.kernels.physics_launch import launch_kernel, to_batched

# The kernel's shared memory sets these limits. Larger systems use PyTorch's Cholesky factorization.
MAX_SYSTEM_SIZE = 104
MAX_RIGHT_SIDE_COUNT = 3


def mix_scales(correlations: Tensor, mixtures: Tensor) -> Tensor:
    """Returns the weighted sum of e, e⁴, e¹⁶ and e⁶⁴, where e is `correlations`.

    mixtures: (..., SCALE_COUNT + 1), the weights and an unused nugget, broadcast against `correlations`.
    """
    first_weight, *weights, _nugget = mixtures.unbind(-1)
    covariance = correlations * first_weight
    power = correlations.clone()
    for weight in weights:
        covariance.addcmul_(power.clamp_(min=1e-3).square_().square_(), weight)  # never subnormal, which is slow
    return covariance


def solve_covariance(
    correlations: Tensor, mixtures: Tensor, right_sides: Tensor, sizes: Tensor, backend: str = "auto"
) -> tuple[Tensor, Tensor]:
    """For each of B maps, G blocks and Q mixtures, solves (`mix_scales` + nugget × identity) x = right side, in fp64.

    correlations: (B, G, n, n), exp(-distance).
    mixtures: (B or 1, Q, SCALE_COUNT + 1), the scales' weights and the nugget.
    right_sides: (B, G, c, n). sizes: (B, G) int64, the valid rows; the padding must be finite.
    Returns x, (B, G, Q, c, n), which is 0 past a block's size, and the log determinants, (B, G, Q).
    """
    map_count, block_count, right_side_count, padded_size = right_sides.shape
    if (
        not extension.should_use_extension(backend, correlations)
        or padded_size > MAX_SYSTEM_SIZE
        or right_side_count > MAX_RIGHT_SIDE_COUNT
    ):
        return _solve_by_cholesky(correlations, mixtures, right_sides, sizes)
    log_determinants = correlations.new_empty(map_count, block_count, mixtures.shape[1])
    solutions = correlations.new_empty(*log_determinants.shape, right_side_count, padded_size)
    params = extension.bindings.CovarianceSolveParams(
        correlations=correlations,
        mixtures=to_batched(mixtures),
        right_sides=right_sides,
        sizes=sizes,
        group_count=log_determinants.numel(),
        block_count=block_count,
        mixture_count=mixtures.shape[1],
        right_side_count=right_side_count,
        padded_size=padded_size,
        solutions=solutions,
        log_determinants=log_determinants,
    )
    launch_kernel(params, correlations.device)
    return solutions, log_determinants


def _solve_by_cholesky(
    correlations: Tensor, mixtures: Tensor, right_sides: Tensor, sizes: Tensor
) -> tuple[Tensor, Tensor]:
    padding_mask = torch.arange(right_sides.shape[3], device=sizes.device) >= sizes[:, :, None, None]  # (B, G, 1, n)
    matrices = mix_scales(correlations[:, :, None], mixtures[:, None, :, None, None])
    matrices.masked_fill_(padding_mask[..., None] | padding_mask[..., None, :], 0)
    matrices.diagonal(0, 3, 4).add_(mixtures[:, None, :, -1:]).masked_fill_(padding_mask, 1)
    # `cholesky` and `cholesky_solve` would read an error code on the host.
    factors = torch.linalg.cholesky_ex(matrices.mT, check_errors=False).L
    whitened = torch.linalg.solve_triangular(
        factors, right_sides.masked_fill(padding_mask, 0).mT[:, :, None], upper=False
    )
    solutions = torch.linalg.solve_triangular(factors.mT, whitened, upper=True)
    return solutions.mT, 2 * factors.diagonal(0, 3, 4).log().sum(3)
