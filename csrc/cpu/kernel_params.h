// The parameters of the CPU kernels, and the table of kernels that each instruction set's build of kernels.cpp
// provides. Feature maps are channels-last.
#pragma once
#include <cstddef>
#include <cstdint>

namespace radioformer {
struct PhysicsKernelTable;
}

namespace radioformer::cpu {

// The dimensions of models/radioformer.py. bindings.cpp exports them, and Python checks them.
constexpr int kMapSize = 256;
constexpr int kPatchSize = 16;
constexpr int kPatchesPerSide = kMapSize / kPatchSize;
constexpr int kEmbedDim = 192;
constexpr int kHeadCount = 6;
constexpr int kWallWindowSize = 12;

// A linear layer with integer weights, as kernels/cpu/packed_linear.py packs it.
struct PackedLinear {
  // (out_features / kPanelWidth, in_features / kGroupSize, kPanelWidth). A word holds kGroupSize weights of one output.
  const int32_t* weights;
  const float*
      output_constants;  // (3, out_features): each output's scale, the sum of its integer weights, and its bias
  int in_features;
  int out_features;
  bool is_int8;  // int8 weights and activations in groups of 4; otherwise int16 in groups of 2
};

// Sequences packed along the rows of a tensor.
struct VarlenLayout {
  int sequence_count;
  int max_seqlen;
  const int32_t* cu_seqlens;  // (sequence_count + 1); null if every sequence has `max_seqlen` rows
};

// A tensor of shape (rows, head_count, head_dim) whose last two dimensions are contiguous.
struct HeadTensorView {
  void* data;
  int64_t row_stride;  // in elements
  bool is_bf16;        // otherwise fp32
};

struct AttentionParams {
  HeadTensorView q;
  HeadTensorView k;
  HeadTensorView v;
  HeadTensorView output;
  VarlenLayout query_layout;
  VarlenLayout key_layout;
  int head_count;
  int head_dim;
  bool use_bf16;  // for the products, if the build supports it
  float* lse;     // (query rows, head_count): log2 of the softmax denominator; may be null in the forward pass

  // For the backward pass only.
  HeadTensorView grad_output;
  HeadTensorView grad_q;
  HeadTensorView grad_k;
  HeadTensorView grad_v;
};

struct TransformerBlockWeights {
  PackedLinear input_projection;
  PackedLinear output_projection;
  PackedLinear mlp_up;  // its `weights` are null in a block without an MLP
  PackedLinear mlp_down;
  bool use_bf16_attention;
};

using Fp16 = uint16_t;

struct DecoderWeights {
  PackedLinear to_coarse;
  PackedLinear coarse_first;
  PackedLinear coarse_second;
  PackedLinear to_fine;
  PackedLinear fine;
  const float* to_pixels;  // (in_features + 1, 16): the transposed weight, then the bias
};

struct CpuKernelTable {
  const char* name;  // of the instruction set
  int panel_width;
  bool has_int8;
  bool has_bf16_attention;
  bool has_bf16;  // in hardware, so that bf16 is faster than fp32
  void (*attention)(const AttentionParams&);
  void (*attention_backward)(const AttentionParams&);
  void (*patch_embedding)(const PackedLinear&, const float* positions, const uint8_t* buildings, int city_count,
                          float* output);
  void (*point_embedding)(const PackedLinear&, const float* frequencies, const float* readings, int row_count,
                          float* output);
  void (*key_value_projection)(const PackedLinear&, const float* input, int row_count, HeadTensorView output);
  void (*transformer_block)(const TransformerBlockWeights&, const float* input, int row_count,
                            VarlenLayout query_layout, HeadTensorView key_values, VarlenLayout key_layout,
                            float* output);
  void (*skip_encoder)(const PackedLinear& coarse, const PackedLinear& fine, const uint8_t* buildings, int city_count,
                       Fp16* coarse_skip, Fp16* fine_skip);
  void (*decoder)(const DecoderWeights&, const float* patches, int map_count, int city_count, const Fp16* coarse_skip,
                  const Fp16* fine_skip, const float* free_probability, float* output);
  void (*wall_classifier)(const PackedLinear& input_layer, const PackedLinear& hidden_layer, const float* output_layer,
                          const uint8_t* buildings, int city_count, float* free_probability);
  const PhysicsKernelTable* physics_kernels;
};

// Defined by the two builds of physics_kernels.cpp.
extern const PhysicsKernelTable physics_kernels_8_lanes;
extern const PhysicsKernelTable physics_kernels_16_lanes;

enum ScratchSlot {
  kSharedSlot,       // requested before a parallel region, for all of its threads
  kThreadLocalSlot,  // requested inside a parallel region, by each thread
  kSlotCount
};

// The calling thread's buffer for `slot`: 64-byte aligned, at least `byte_count` bytes, and reused between calls.
void* get_scratch_buffer(ScratchSlot slot, size_t byte_count);

}  // namespace radioformer::cpu
