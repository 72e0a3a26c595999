"""The C++/CUDA extension. The structs of the same names in csrc/ document the shapes and units.

Nothing here validates a tensor: callers in `radioformer_fast.kernels` check shapes, dtypes and devices.
"""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

type _Address = int  # `Tensor.data_ptr()`, or 0 for null
type _Stream = int | None  # a raw CUDA stream of the current device, or None for the CPU
type _BatchedTensor = tuple[Tensor | None, int]  # a tensor and its stride between maps
type _VarlenLayout = tuple[int, int, _Address]  # sequence_count, max_seqlen, cu_seqlens
type _HeadTensorView = tuple[_Address, int, bool]  # data, row_stride, is_bf16

INTERFACE_VERSION: int
HAS_CUDA: bool

# csrc/module.cpp. Both functions return True if every point is known to be valid, and always False on a GPU.

def sample_points(
    buildings: _Address,
    map_stride: int,
    map_count: int,
    height: int,
    width: int,
    point_count: int,
    cells_per_side: int,
    region: Sequence[int],
    seed: int,
    device_seed: _Address,
    points: _Address,
    stream: _Stream,
    /,
) -> bool: ...
def gather_points(
    maps: _Address,
    strides: Sequence[int],
    element_size: int,
    map_count: int,
    height: int,
    width: int,
    point_count: int,
    points: _Address,
    values: _Address,
    stream: _Stream,
    /,
) -> bool: ...

# csrc/cpu/bindings.cpp. These structs hold addresses, so the caller keeps the tensors alive.

MODEL_DIMENSIONS: dict[str, int]  # map_size, patch_size, embed_dim, head_count and wall_window_size

class PackedLinear:
    def __init__(
        self, *, weights: _Address, output_constants: _Address, in_features: int, out_features: int, is_int8: bool
    ) -> None: ...

class TransformerBlockWeights:
    def __init__(
        self,
        *,
        input_projection: PackedLinear,
        output_projection: PackedLinear,
        mlp_up: PackedLinear | None,
        mlp_down: PackedLinear | None,
        use_bf16_attention: bool,
    ) -> None: ...

class DecoderWeights:
    def __init__(
        self,
        *,
        to_coarse: PackedLinear,
        coarse_first: PackedLinear,
        coarse_second: PackedLinear,
        to_fine: PackedLinear,
        fine: PackedLinear,
        to_pixels: _Address,
    ) -> None: ...

class CpuKernelTable:
    name: str
    panel_width: int
    has_int8: bool  # whether the build has int8 products
    has_bf16_attention: bool
    has_bf16: bool
    physics_kernels: PhysicsKernelTable
    def attention(
        self,
        tensors: Sequence[_HeadTensorView],
        query_layout: _VarlenLayout,
        key_layout: _VarlenLayout,
        head_count: int,
        head_dim: int,
        lse: _Address,
        /,
    ) -> None: ...
    def patch_embedding(
        self, layer: PackedLinear, positions: _Address, buildings: _Address, city_count: int, output: _Address, /
    ) -> None: ...
    def point_embedding(
        self, layer: PackedLinear, frequencies: _Address, readings: _Address, row_count: int, output: _Address, /
    ) -> None: ...
    def key_value_projection(
        self, layer: PackedLinear, input: _Address, row_count: int, output: _HeadTensorView, /
    ) -> None: ...
    def transformer_block(
        self,
        weights: TransformerBlockWeights,
        input: _Address,
        row_count: int,
        query_layout: _VarlenLayout,
        key_values: _HeadTensorView,
        key_layout: _VarlenLayout,
        output: _Address,
        /,
    ) -> None: ...
    def skip_encoder(
        self,
        coarse: PackedLinear,
        fine: PackedLinear,
        buildings: _Address,
        city_count: int,
        coarse_skip: _Address,
        fine_skip: _Address,
        /,
    ) -> None: ...
    def decoder(
        self,
        weights: DecoderWeights,
        patches: _Address,
        map_count: int,
        city_count: int,
        coarse_skip: _Address,
        fine_skip: _Address,
        free_probability: _Address,
        output: _Address,
        /,
    ) -> None: ...
    def wall_classifier(
        self,
        input_layer: PackedLinear,
        hidden_layer: PackedLinear,
        output_layer: _Address,
        buildings: _Address,
        city_count: int,
        free_probability: _Address,
        /,
    ) -> None: ...

def list_cpu_kernel_tables() -> list[CpuKernelTable]: ...

# csrc/physics/bindings.cpp. These structs keep their tensors alive, and make the input tensors contiguous.

class PhysicsKernelTable: ...

scalar_physics_kernels: PhysicsKernelTable
cuda_physics_kernels: PhysicsKernelTable  # only if HAS_CUDA

def get_workspace_word_count(height: int, width: int, /) -> int: ...

class _LineOfSightParams(Protocol):
    @property
    def pixel_size(self) -> float: ...
    @property
    def los_db_per_decade(self) -> float: ...
    @property
    def reference_loss_db(self) -> float: ...

class _PhysicsKernelParams:
    def launch(self, table: PhysicsKernelTable, stream: _Stream, /) -> None: ...

class PathLossKernelParams(_PhysicsKernelParams):
    def __init__(
        self,
        *,
        images: Tensor,
        sources: Tensor,
        path_loss_params: Tensor,
        active: Tensor | None,
        source_count: int,
        sources_per_image: int,
        height: int,
        width: int,
        sweep_count: int,
        extend_into_walls: int,
        loss: Tensor,
        workspace: Tensor | None,
    ) -> None: ...

class LogEvidenceParams(_PhysicsKernelParams):
    def __init__(
        self,
        *,
        line_of_sight: _LineOfSightParams,
        positions: _BatchedTensor,
        first_losses: _BatchedTensor,
        other_losses: _BatchedTensor,
        readings: Tensor,
        summaries: Tensor,
        regression_priors: Tensor,
        position_priors: Tensor | None,
        active: Tensor | None,
        map_count: int,
        element_count: int,
        first_loss_count: int,
        padded_reading_count: int,
        regime_count: int,
        evidence: Tensor,
        weights: Tensor | None,
    ) -> None: ...

class MarginalizationParams(_PhysicsKernelParams):
    def __init__(
        self,
        *,
        evidence: Tensor,
        regions: _BatchedTensor,
        log_priors: _BatchedTensor,
        active: Tensor | None,
        map_count: int,
        element_count: int,
        regime_count: int,
        exact_regime_bits: int,
        marginals: Tensor,
    ) -> None: ...

class MixtureMomentsParams(_PhysicsKernelParams):
    def __init__(
        self,
        *,
        line_of_sight: _LineOfSightParams,
        coordinates: _BatchedTensor,
        losses: Tensor,
        samples: Tensor,
        map_count: int,
        element_count: int,
        simulated_count: int,
        sample_count: int,
        output: Tensor,
    ) -> None: ...

class KernelSumParams(_PhysicsKernelParams):
    def __init__(
        self,
        *,
        features: Tensor,
        centers: Tensor,
        weights: Tensor,
        reading_counts: Tensor,
        map_count: int,
        element_count: int,
        padded_reading_count: int,
        output: Tensor,
    ) -> None: ...

class WallClassificationParams(_PhysicsKernelParams):
    def __init__(
        self,
        *,
        buildings: Tensor,
        offsets: Tensor,
        weights: Tensor,
        map_count: int,
        element_count: int,
        height: int,
        width: int,
        free_probability: Tensor,
    ) -> None: ...

class PixelSnappingParams(_PhysicsKernelParams):
    def __init__(
        self,
        *,
        roof_mask: _BatchedTensor,
        coordinates: Tensor,
        group_count: int,
        point_count: int,
        height: int,
        width: int,
        pixels: Tensor,
        near_wall: Tensor,
    ) -> None: ...

class ReadingSelectionParams(_PhysicsKernelParams):
    def __init__(
        self,
        *,
        readings: Tensor,
        counts: Tensor,
        bounds: Tensor,
        group_count: int,
        padded_count: int,
        max_selected_count: int,
        db_per_decade: float,
        length_scale: float,
        workspace: Tensor,
        indices: Tensor,
        selected_readings: Tensor,
        summaries: Tensor,
    ) -> None: ...

class ResamplingParams(_PhysicsKernelParams):
    def __init__(
        self,
        *,
        log_masses: _BatchedTensor,
        active: Tensor | None,
        group_count: int,
        element_count: int,
        sample_count: int,
        indices: Tensor,
        log_totals: Tensor,
    ) -> None: ...

class SampleSelectionParams(_PhysicsKernelParams):
    def __init__(
        self,
        *,
        particles: Tensor,
        marginals: Tensor,
        log_totals: Tensor,
        regions: _BatchedTensor,
        log_priors: _BatchedTensor,
        active: Tensor | None,
        group_count: int,
        pixel_count: int,
        width: int,
        regime_count: int,
        converged_sample_count: int,
        exact_sample_count: int,
        inexact_sample_count: int,
        max_sample_count: int,
        convergence_radius: float,
        pixels: Tensor,
        log_weights: Tensor,
        flags: Tensor,
    ) -> None: ...

class BlockSelectionParams(_PhysicsKernelParams):
    def __init__(
        self,
        *,
        points: Tensor,
        counts: Tensor,
        group_count: int,
        padded_count: int,
        workspace: Tensor,
        keys: Tensor,
        members: Tensor,
        sizes: Tensor,
    ) -> None: ...

class CovarianceSolveParams(_PhysicsKernelParams):
    def __init__(
        self,
        *,
        correlations: Tensor,
        mixtures: _BatchedTensor,
        right_sides: Tensor,
        sizes: Tensor,
        group_count: int,
        block_count: int,
        mixture_count: int,
        right_side_count: int,
        padded_size: int,
        solutions: Tensor,
        log_determinants: Tensor,
    ) -> None: ...
