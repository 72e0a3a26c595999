// The table of CPU kernels. Compiled once for each instruction set, with ISA defined as its name.
#include "cpu/attention_backward.h"
#include "cpu/decoder.h"
#include "cpu/walls.h"

#define STRINGIFY(name) #name
#define EXPAND_AND_STRINGIFY(name) STRINGIFY(name)

namespace radioformer::cpu {

extern const CpuKernelTable ISA;
const CpuKernelTable ISA = {
    .name = EXPAND_AND_STRINGIFY(ISA),
    .panel_width = kPanelWidth,
    .has_int8 = kHasInt8,
    .has_bf16_attention = kHasBf16,
    .has_bf16 = kHasBf16 && !kIsEmulated,
    .attention = run_attention,
    .attention_backward = run_attention_backward,
    .patch_embedding = run_patch_embedding,
    .point_embedding = run_point_embedding,
    .key_value_projection = run_key_value_projection,
    .transformer_block = run_transformer_block,
    .skip_encoder = run_skip_encoder,
    .decoder = run_decoder,
    .wall_classifier = run_wall_classifier,
    .physics_kernels = kLaneCount == 8 ? &physics_kernels_8_lanes : &physics_kernels_16_lanes,
};

}  // namespace radioformer::cpu
