"""Launches csrc/physics/wall_classifier.h. Its reference is the module `OrientedWallClassifier`."""

from torch import Tensor

from radioformer_fast.kernels import extension, physics_launch


def classify_walls(building_mask: Tensor, offsets: Tensor, weights: Tensor) -> Tensor:
    """Returns each pixel's probability of being free, (C, H, W) fp32. It needs the extension.

    building_mask: (C, H, W) uint8 of 0 and 1.
    offsets: (8, pixel_count, 2) int32, the window's row and col offsets in each pose.
    weights: fp32, the concatenation of each layer's transposed weight and bias.
    """
    map_count, height, width = building_mask.shape
    free_probability = weights.new_empty(map_count, height, width)
    params = extension.bindings.WallClassificationParams(
        buildings=building_mask,
        offsets=offsets,
        weights=weights,
        map_count=map_count,
        element_count=height * width,
        height=height,
        width=width,
        free_probability=free_probability,
    )
    physics_launch.launch_kernel(params, building_mask.device)
    return free_probability
