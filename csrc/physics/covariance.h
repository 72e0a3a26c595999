// A group kernel that solves one small kriging system in shared memory. kernels/ops/covariance.py documents it.
#pragma once
#include "common/thread_group.h"
#include "physics/kernel_sums.h"

namespace radioformer {

// These limits need 46 KB of shared memory, and every GPU gives a block 48 KB.
constexpr int kMaxSystemSize = 104;
constexpr int kMaxRightSideCount = 3;

struct CovarianceSolveParams {
  const double* correlations;      // (map_count, block_count, padded_size, padded_size)
  Batched<const double> mixtures;  // (mixture_count, kScaleCount + 1)
  const double* right_sides;       // (map_count, block_count, right_side_count, padded_size)
  const int64_t* sizes;            // (map_count, block_count)
  int64_t group_count;             // map_count × block_count × mixture_count
  int64_t block_count;
  int64_t mixture_count;
  int64_t right_side_count;
  int64_t padded_size;
  double* solutions;         // (group_count, right_side_count, padded_size)
  double* log_determinants;  // (group_count)

  struct SharedMemory {
    double rows[kMaxSystemSize * (kMaxSystemSize + 1) / 2 + kMaxSystemSize * kMaxRightSideCount];
  };
};

// Gaussian elimination on the packed upper triangle. Each row is followed by its entries of the right sides.
template <class Group>
HOST_DEVICE void run_group(const CovarianceSolveParams& params, int64_t index, Group& group,
                           CovarianceSolveParams::SharedMemory& shared) {
  constexpr int kColumnStep = Group::kThreadCount < 32 ? Group::kThreadCount : 32;
  constexpr int kRowStep = Group::kThreadCount / kColumnStep;
  const int first_row = group.get_thread_index() / kColumnStep;
  const int first_column = group.get_thread_index() % kColumnStep;
  const int64_t block = index / params.mixture_count;
  const double* mixture =
      params.mixtures[block / params.block_count] + index % params.mixture_count * (kScaleCount + 1);
  const int padded_size = params.padded_size;
  const int right_side_count = params.right_side_count;
  const int size = params.sizes[block];
  const int column_count = size + right_side_count;
  const auto get_row = [&](int i) { return shared.rows + i * column_count - i * (i + 1) / 2; };  // columns from i

  double scale_weights[kScaleCount];
  UNROLL for (int scale = 0; scale < kScaleCount; ++scale) scale_weights[scale] = mixture[scale];
  const double nugget = mixture[kScaleCount];
  for (int i = first_row; i < size; i += kRowStep) {
    const double* correlations = params.correlations + (block * padded_size + i) * padded_size;
    double* row = get_row(i);
    for (int j = i + first_column; j < size; j += kColumnStep) {
      double power = correlations[j];
      double sum = 0;
      UNROLL for (int scale = 0; scale < kScaleCount; ++scale) {
        sum += scale_weights[scale] * power;
        power = power > 1e-3 ? power : 1e-3;
        power *= power;
        power *= power;
      }
      row[j] = sum;
    }
    if (first_column == 0) row[i] += nugget;
    for (int side = first_column; side < right_side_count; side += kColumnStep)
      row[size + side] = params.right_sides[(block * right_side_count + side) * padded_size + i];
  }
  for (int k = 0; k < size; ++k) {
    group.barrier();
    const double* pivot_row = get_row(k);
    const double inverse = 1 / pivot_row[k];
    for (int i = k + 1 + first_row; i < size; i += kRowStep) {
      double* row = get_row(i);
      const double factor = pivot_row[i] * inverse;
      for (int j = i + first_column; j < column_count; j += kColumnStep) row[j] -= factor * pivot_row[j];
    }
  }
  for (int k = size - 1; k >= 0; --k) {
    group.barrier();
    for (int j = size; j < column_count; ++j) {
      const double solution = get_row(k)[j] / get_row(k)[k];
      for (int i = group.get_thread_index(); i < k; i += Group::kThreadCount) get_row(i)[j] -= get_row(i)[k] * solution;
    }
  }
  for (int side = 0; side < right_side_count; ++side)
    for (int i = group.get_thread_index(); i < padded_size; i += Group::kThreadCount)
      params.solutions[(index * right_side_count + side) * padded_size + i] =
          i < size ? get_row(i)[size + side] / get_row(i)[i] : 0;
  if (group.get_thread_index() != 0) return;
  double log_determinant = 0;
  for (int first = 0; first < size; first += 8) {  // a product of 8 pivots cannot overflow or underflow
    double product = 1;
    for (int i = first; i < first + 8 && i < size; ++i) product *= get_row(i)[i];
    log_determinant += log(product);
  }
  params.log_determinants[index] = log_determinant;
}

}  // namespace radioformer
