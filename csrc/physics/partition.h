// A k-d partition of 2-D points into compact parts of nearly equal size, computed by a thread group.
#pragma once
#include "common/thread_group.h"

namespace radioformer {

// The positions [begin, end) of a k-d partition, which divide into `part_count` parts.
struct PartitionNode {
  int begin;
  int end;
  int part_count;

  HOST_DEVICE int size() const { return end - begin; }
  HOST_DEVICE PartitionNode get_child(bool is_second) const {
    const int split_position = begin + size() * (part_count / 2) / part_count;
    return is_second ? PartitionNode{split_position, end, part_count - part_count / 2}
                     : PartitionNode{begin, split_position, part_count / 2};
  }
  // The descendant that holds `position`, at most `depth` levels down.
  HOST_DEVICE PartitionNode find_descendant(int position, int depth = 32) const {
    PartitionNode node = *this;
    for (; depth > 0 && node.part_count > 1; --depth) node = node.get_child(position >= node.get_child(true).begin);
    return node;
  }
  HOST_DEVICE PartitionNode find_part(int index) const {
    PartitionNode node = *this;
    while (node.part_count > 1) {
      const bool is_second = index >= node.part_count / 2;
      if (is_second) index -= node.part_count / 2;
      node = node.get_child(is_second);
    }
    return node;
  }
};

// The axis of the larger variance among points[order[node.begin .. node.end)].
HOST_DEVICE int find_widest_axis(const float* points, const int32_t* order, PartitionNode node) {
  double squared_deviations[2];
  UNROLL for (int axis = 0; axis < 2; ++axis) {
    double sum = 0;
    for (int i = node.begin; i < node.end; ++i) sum += points[2 * order[i] + axis];
    const double mean = sum / node.size();
    squared_deviations[axis] = 0;
    for (int i = node.begin; i < node.end; ++i) {
      const double offset = points[2 * order[i] + axis] - mean;
      squared_deviations[axis] += offset * offset;
    }
  }
  return squared_deviations[1] / node.size() > squared_deviations[0] / node.size();
}

// The position of keys[stride * index] in a stable sort of the keys [begin, end).
HOST_DEVICE int find_sorted_position(const float* keys, int stride, int begin, int end, int index) {
  const float key = keys[stride * index];
  int position = begin;
  for (int i = begin; i < index; ++i) position += keys[stride * i] <= key;
  for (int i = index + 1; i < end; ++i) position += keys[stride * i] < key;
  return position;
}

// Orders finite `points`, (root.end, 2), so that each part of `root` is compact. `workspace` is (3, root.end), and
// its first row receives the order. `keys` is (root.end). Ends with a barrier.
template <class Group>
HOST_DEVICE void partition_points(Group& group, const float* points, PartitionNode root, int32_t* workspace,
                                  float* keys) {
  int32_t* order = workspace;
  int32_t* previous_order = workspace + root.end;
  int32_t* axes = workspace + 2 * root.end;
  for (int i = group.get_thread_index(); i < root.end; i += Group::kThreadCount) order[i] = i;
  group.barrier();
  for (int depth = 0; (1 << depth) < root.part_count; ++depth) {
    for (int i = group.get_thread_index(); i < root.end; i += Group::kThreadCount) {
      const PartitionNode node = root.find_descendant(i, depth);
      if (i == node.begin && node.part_count > 1) axes[i] = find_widest_axis(points, order, node);
    }
    group.barrier();
    for (int i = group.get_thread_index(); i < root.end; i += Group::kThreadCount) {
      const PartitionNode node = root.find_descendant(i, depth);
      keys[i] = node.part_count > 1 ? points[2 * order[i] + axes[node.begin]] : 0;
      previous_order[i] = order[i];
    }
    group.barrier();
    for (int i = group.get_thread_index(); i < root.end; i += Group::kThreadCount) {
      const PartitionNode node = root.find_descendant(i, depth);
      order[find_sorted_position(keys, 1, node.begin, node.end, i)] = previous_order[i];
    }
    group.barrier();
  }
}

}  // namespace radioformer
