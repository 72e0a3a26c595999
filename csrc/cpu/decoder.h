// `SkipEncoder` and `Decoder`. Each 1×1 layer runs on the strip that the previous layer has just written, and its
// epilogue performs the depth-to-space step, so only three small fp16 feature maps and the radio map reach main memory.
#pragma once
#include "cpu/transformer.h"

namespace radioformer::cpu {
namespace {

constexpr int kCoarseSize = 32;
constexpr int kCoarseChannelCount = 64;
constexpr int kFineSize = 64;
constexpr int kFineChannelCount = 32;
// A cell is the square of map pixels that one feature pixel covers.
constexpr int kCoarseCellSize = kMapSize / kCoarseSize;
constexpr int kCoarseCellArea = kCoarseCellSize * kCoarseCellSize;
constexpr int kFineCellSize = kMapSize / kFineSize;
constexpr int kFineCellArea = kFineCellSize * kFineCellSize;
constexpr int kFeatureRowLength = kCoarseSize * kCoarseChannelCount;  // the elements in a row of either feature map
constexpr int kCoarseElementCount = kCoarseSize * kFeatureRowLength;
constexpr int kFineElementCount = kFineSize * kFeatureRowLength;
static_assert(kFeatureRowLength == kFineSize * kFineChannelCount);

void run_skip_encoder(const PackedLinear& coarse, const PackedLinear& fine, const uint8_t* buildings, int city_count,
                      Fp16* coarse_skip, Fp16* fine_skip) {
#pragma omp parallel for schedule(static)
  for (int64_t strip_index = 0; strip_index < city_count * kFineSize / kStripHeight; ++strip_index) {
    const int top = strip_index * kStripHeight % kFineSize;
    const uint8_t* pixels = buildings + strip_index * kStripHeight * kFineCellSize * kMapSize;

    alignas(64) Fp16 fine_cells[(kStripHeight + 2) * kFineSize * kFineCellArea];  // with one row above and one below
    for (int y = top ? -1 : 0; y < min(kStripHeight + 1, kFineSize - top); ++y)
      for (int x = 0; x < kFineSize; ++x)
        space_to_depth<kFineCellSize>(pixels + (y * kMapSize + x) * kFineCellSize,
                                      fine_cells + ((y + 1) * kFineSize + x) * kFineCellArea);
    Fp16* fine_strip = fine_skip + strip_index * kStripHeight * kFeatureRowLength;
    const auto fine_epilogue = [=](int y, int x, int channel, VecF32 values) {
      store_fp16(fine_strip + y * kFeatureRowLength + x * kFineChannelCount + channel, values);
    };
    apply_convolution<kFineSize, kFineCellArea>(fine, fine_cells + kFineSize * kFineCellArea, top, fine_epilogue);

    alignas(64) float coarse_cells[kCoarseSize * kCoarseCellArea];
    for (int y = 0; y < kStripHeight / 2; ++y) {
      for (int x = 0; x < kCoarseSize; ++x)
        space_to_depth<kCoarseCellSize>(pixels + (y * kMapSize + x) * kCoarseCellSize,
                                        coarse_cells + x * kCoarseCellArea);
      Fp16* coarse_row = coarse_skip + (strip_index * kStripHeight / 2 + y) * kFeatureRowLength;
      const auto coarse_epilogue = [=](int x, int channel, VecF32 values) {
        store_fp16(coarse_row + x * kCoarseChannelCount + channel, values);
      };
      apply_linear<kCoarseCellArea>(coarse, coarse_cells, kCoarseSize, coarse_epilogue);
    }
  }
}

// The epilogue of a layer whose outputs are 2×2 pixels of kChannelCount. It adds `skip`, applies ReLU, and writes two
// rows of the feature map `output`.
template <int kChannelCount>
INLINE auto make_skip_epilogue(const Fp16* skip, Fp16* output) {
  constexpr int kElementsPerCacheLine = 64 / sizeof(Fp16);
  return [=](int x, unsigned column, VecF32 values) {
    const int offset =
        column / (2 * kChannelCount) * kFeatureRowLength + x * 2 * kChannelCount + column % (2 * kChannelCount);
    if (column % kElementsPerCacheLine == 0) {
      prefetch(skip + offset + 2 * kFeatureRowLength);
      prefetch(output + offset + 2 * kFeatureRowLength);
    }
    store_fp16(output + offset, relu(values + load_fp16(skip + offset)));
  };
}

// The last layer, in fp32, on kTileRows cells. Its outputs are clamped to [0, 1] and multiplied by `free_probability`.
INLINE void decode_cells(const float* weights, const float* features, const float* free_probability, float* output) {
  Tile<Fp32Format, kTileRows, kFineCellArea / kLaneCount> tile;
  tile.add_product(reinterpret_cast<const int32_t*>(features), kFineChannelCount, 1,
                   reinterpret_cast<const int32_t*>(weights), kFineCellArea, kFineChannelCount);
  const float* bias = weights + kFineChannelCount * kFineCellArea;
  alignas(64) float cells[kTileRows * kFineCellArea];
  tile.for_each_vector([&](int x, int pixel, VecF32 values) {
    store(cells + x * kFineCellArea + pixel, min(relu(values + load(bias + pixel)), splat(1)));
  });
  UNROLL for (int y = 0; y < kFineCellSize; ++y) {
    UNROLL for (int x = 0; x < kTileRows; ++x) {
      const int offset = y * kMapSize + x * kFineCellSize;
      store(output + offset,
            load<__m128>(cells + x * kFineCellArea + y * kFineCellSize) * load<__m128>(free_probability + offset));
    }
  }
}

// The last convolution and the last layer on one strip, which gives kStripHeight * kFineCellSize rows of the radio map.
void decode_output_strip(const DecoderWeights& weights, const Fp16* strip, int top, const float* free_probability,
                         float* output) {
  alignas(64) float features[kStripHeight * kFeatureRowLength];
  const auto epilogue = [&](int y, int x, int channel, VecF32 values) {
    if (channel == 0) {
      prefetch(free_probability + kFineCellArea * (y * kFineSize + x));
      prefetch(output + kFineCellArea * (y * kFineSize + x));
    }
    store(features + y * kFeatureRowLength + x * kFineChannelCount + channel, relu(values));
  };
  apply_convolution<kFineSize, kFineChannelCount>(weights.fine, strip, top, epilogue);
  for (int cell = 0; cell < kStripHeight * kFineSize; cell += kTileRows) {
    const int corner = cell / kFineSize * kFineCellSize * kMapSize + cell % kFineSize * kFineCellSize;
    decode_cells(weights.to_pixels, features + cell * kFineChannelCount, free_probability + corner, output + corner);
  }
}

// The second coarse convolution with its residual, and `to_fine`, on the strip from row `top`. The pointers are the
// starts of one map's feature maps.
INLINE void upsample_coarse_strip(const DecoderWeights& weights, const Fp16* hidden, const Fp16* residual, int top,
                                  const Fp16* fine_skip, Fp16* fine) {
  alignas(64) float strip[kStripHeight * kFeatureRowLength];
  const auto epilogue = [&](int y, int x, int channel, VecF32 values) {
    const int offset = y * kFeatureRowLength + x * kCoarseChannelCount + channel;
    store(strip + offset, values + load_fp16(residual + top * kFeatureRowLength + offset));
  };
  apply_convolution<kCoarseSize, kCoarseChannelCount>(weights.coarse_second, hidden + top * kFeatureRowLength, top,
                                                      epilogue);
  for (int y = 0; y < kStripHeight; ++y) {
    const int offset = 2 * (top + y) * kFeatureRowLength;
    apply_linear<kCoarseChannelCount>(weights.to_fine, strip + y * kFeatureRowLength, kCoarseSize,
                                      make_skip_epilogue<kFineChannelCount>(fine_skip + offset, fine + offset));
  }
}

// patches: (map_count, patches, kEmbedDim). output: (map_count, kMapSize, kMapSize). The skip features and
// `free_probability` have one entry for each city, which map_count / city_count consecutive maps use.
void run_decoder(const DecoderWeights& weights, const float* patches, int map_count, int city_count,
                 const Fp16* coarse_skip, const Fp16* fine_skip, const float* free_probability, float* output) {
  const size_t scratch_size = 2 * kCoarseElementCount + kFineElementCount;
  Fp16* coarse = static_cast<Fp16*>(get_scratch_buffer(kSharedSlot, sizeof(Fp16) * scratch_size));
  Fp16* hidden = coarse + kCoarseElementCount;
  Fp16* fine = hidden + kCoarseElementCount;
#pragma omp parallel
  for (int64_t map = 0; map < map_count; ++map) {
    const int64_t city = map / (map_count / city_count);
#pragma omp for schedule(static)
    for (int y = 0; y < kPatchesPerSide; ++y) {
      const float* patch_row = patches + (map * kPatchesPerSide + y) * kPatchesPerSide * kEmbedDim;
      const int offset = 2 * y * kFeatureRowLength;
      const auto epilogue =
          make_skip_epilogue<kCoarseChannelCount>(coarse_skip + city * kCoarseElementCount + offset, coarse + offset);
      apply_linear<kEmbedDim, true>(weights.to_coarse, patch_row, kPatchesPerSide, epilogue);
    }
#pragma omp for schedule(static)
    for (int top = 0; top < kCoarseSize; top += kStripHeight) {
      const auto epilogue = [=](int y, int x, int channel, VecF32 values) {
        store_fp16(hidden + (top + y) * kFeatureRowLength + x * kCoarseChannelCount + channel, relu(values));
      };
      apply_convolution<kCoarseSize, kCoarseChannelCount>(weights.coarse_first, coarse + top * kFeatureRowLength, top,
                                                          epilogue);
    }
#pragma omp for schedule(static)
    for (int top = 0; top < kCoarseSize; top += kStripHeight)
      upsample_coarse_strip(weights, hidden, coarse, top, fine_skip + city * kFineElementCount, fine);
#pragma omp for schedule(static) nowait
    for (int top = 0; top < kFineSize; top += kStripHeight) {
      const int map_row = top * kFineCellSize;
      decode_output_strip(weights, fine + top * kFeatureRowLength, top,
                          free_probability + (city * kMapSize + map_row) * kMapSize,
                          output + (map * kMapSize + map_row) * kMapSize);
    }
  }
}

}  // namespace
}  // namespace radioformer::cpu
