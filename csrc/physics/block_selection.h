// Selects blocks of readings for the kriging likelihood: `select_blocks` in kernels/ops/selection.py.
// One group runs one map.
#pragma once
#include "physics/partition.h"

namespace radioformer {

constexpr int kBlockSize = 48;
constexpr int kCompactBlockCount = 4;

struct BlockSelectionParams {
  const float* points;    // (group_count, padded_count, 2)
  const int64_t* counts;  // (group_count)
  int64_t group_count;
  int64_t padded_count;
  int32_t* workspace;  // (group_count, 3, padded_count)
  float* keys;         // (group_count, padded_count)
  int64_t* members;    // (group_count, kCompactBlockCount + 1, kBlockSize)
  int64_t* sizes;      // (group_count, kCompactBlockCount + 1)

  struct SharedMemory {};
};

template <class Group>
HOST_DEVICE void run_group(const BlockSelectionParams& params, int64_t map, Group& group,
                           BlockSelectionParams::SharedMemory&) {
  constexpr int kBlockCount = kCompactBlockCount + 1;
  const int count = params.counts[map];
  const PartitionNode root = {0, count, count > kBlockSize ? (count + kBlockSize - 1) / kBlockSize : 1};
  int32_t* order = params.workspace + map * 3 * params.padded_count;
  partition_points(group, params.points + map * params.padded_count * 2, root, order,
                   params.keys + map * params.padded_count);
  int min_part_size = count;
  for (int part = 0; part < root.part_count; ++part) {
    const int part_size = root.find_part(part).size();
    if (part_size < min_part_size) min_part_size = part_size;
  }
  const int part_step = (root.part_count + kCompactBlockCount - 1) / kCompactBlockCount;
  for (int i = group.get_thread_index(); i < kBlockCount * kBlockSize; i += Group::kThreadCount) {
    const int block = i / kBlockSize;
    const int member = i % kBlockSize;
    const bool is_scattered = block == kCompactBlockCount;
    const int block_size =
        (is_scattered ? root.part_count > 1 : block * part_step < root.part_count) ? min_part_size : 0;
    if (member == 0) params.sizes[map * kBlockCount + block] = block_size;
    int64_t& output = params.members[map * kBlockCount * kBlockSize + i];
    if (member >= block_size) output = 0;
    else if (is_scattered) output = order[member * (count / min_part_size)];
    else output = order[root.find_part(block * part_step).begin + member];
  }
}

}  // namespace radioformer
