"""Attention, point sampling and gathering on tensors. Each operation selects its implementation with `backend=`."""

from . import extension, extension_check
from .ops.attention import attention
from .ops.points import gather_points, sample_points

__all__ = ["attention", "gather_points", "sample_points"]

extension.register_self_check(extension_check.check_extension)
