"""Running convolutions in full fp32 precision on a GPU, without changing process-wide settings."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class Fp32Convolutions(TorchFunctionMode):
    """Disables cuDNN's default rounding to TF32. cuDNN's flag is process-wide, whereas this mode is thread-local."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if func is torch.conv2d:
            func = _convolve_in_fp32
        return func(*args, **(kwargs or {}))


def _convolve_in_fp32(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | tuple[int, ...] = 1,
    padding: int | tuple[int, ...] | str = 0,
    dilation: int | tuple[int, ...] = 1,
    groups: int = 1,
) -> Tensor:
    """`torch.conv2d` with `allow_tf32=False`."""
    if isinstance(padding, str) or input.ndim != 4:  # forms that `torch._convolution` does not accept
        return torch.conv2d(input, weight, bias, stride, padding, dilation, groups)
    cudnn = torch.backends.cudnn
    return torch._convolution(
        input,
        weight,
        bias,
        stride=_expand_to_pair(stride),
        padding=_expand_to_pair(padding),
        dilation=_expand_to_pair(dilation),
        transposed=False,
        output_padding=(0, 0),
        groups=groups,
        benchmark=cudnn.benchmark,
        deterministic=cudnn.deterministic or torch.are_deterministic_algorithms_enabled(),
        cudnn_enabled=cudnn.enabled,
        allow_tf32=False,
    )


def _expand_to_pair(value: int | tuple[int, ...]) -> tuple[int, ...]:
    return (value, value) if isinstance(value, int) else value
