// CudaBlock of csrc/common/cuda_launch.cuh on host threads. Only `barrier` orders memory accesses between threads, as
// on a GPU, so ThreadSanitizer reports every access that depends on another ordering.
#pragma once
#include <atomic>
#include <barrier>
#include <cstdint>
#include <cstring>
#include <deque>
#include <thread>
#include <vector>

#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>

extern "C" {
void AnnotateIgnoreSyncBegin(const char* file, int line);
void AnnotateIgnoreSyncEnd(const char* file, int line);
void AnnotateIgnoreWritesBegin(const char* file, int line);  // ignores reads too
void AnnotateIgnoreWritesEnd(const char* file, int line);
}
#endif

namespace radioformer {

template <int kThreads>
class HostBlock {
 public:
  static constexpr int kThreadCount = kThreads;

  // Calls `kernel(block)` on kThreadCount threads. They all omit their barrier call `dropped_barrier`, counted from 0.
  template <class Kernel>
  static void launch(Kernel kernel, int dropped_barrier) {
    SharedState shared;
    std::vector<std::jthread> threads;
    for (int index = 0; index < kThreadCount; ++index)
      threads.emplace_back([&, index] {
        HostBlock block(shared, index, dropped_barrier);
        kernel(block);
      });
  }

  int get_thread_index() const { return thread_index_; }

  void barrier() {
    if (barrier_count_++ == dropped_barrier_) return;
#ifdef __SANITIZE_THREAD__
    // The atomics inside std::barrier also order a thread that leaves late after one that has reached the next barrier,
    // which hides races between the two. So ThreadSanitizer ignores them, and is told the ordering of this phase only.
    phase_ ^= 1;
    __tsan_release(&shared_.phase_tokens[phase_]);
    AnnotateIgnoreSyncBegin(__FILE__, __LINE__);
    AnnotateIgnoreWritesBegin(__FILE__, __LINE__);
    shared_.barrier.arrive_and_wait();
    AnnotateIgnoreWritesEnd(__FILE__, __LINE__);
    AnnotateIgnoreSyncEnd(__FILE__, __LINE__);
    __tsan_acquire(&shared_.phase_tokens[phase_]);
#else
    shared_.barrier.arrive_and_wait();
#endif
  }

  uint32_t ballot(bool predicate) {
    // The high word counts the lanes that have voted, and the low word holds their predicates.
    std::atomic<uint64_t>& votes = shared_.ballots.at(ballot_count_++ * (kThreadCount / 32) + thread_index_ / 32);
    votes.fetch_add(uint64_t(1) << 32 | uint64_t(predicate) << thread_index_ % 32, std::memory_order_relaxed);
    while (votes.load(std::memory_order_relaxed) >> 32 < 32) std::this_thread::yield();
    return uint32_t(votes.load(std::memory_order_relaxed));
  }

  void atomic_min(int* address, int value) const {
    const std::atomic_ref<int> target(*address);
    int current = target.load(std::memory_order_relaxed);
    while (value < current && !target.compare_exchange_weak(current, value, std::memory_order_relaxed)) {
    }
  }

  // A GPU may write `destination` at any time from this call to the wait. So this call fills it with NaN, and the wait
  // copies: an access between the two is a race or a wrong result.
  template <class T>
  void copy_async(T* destination, const T* source) {
    std::memset(destination, 0xff, sizeof(T));
    copies_.push_back({destination, source, sizeof(T), group_count_});
  }

  void commit_copies() { ++group_count_; }

  template <int kMaxPendingGroups>
  void wait_for_copies() {
    for (; !copies_.empty() && copies_.front().group < group_count_ - kMaxPendingGroups; copies_.pop_front())
      std::memcpy(copies_.front().destination, copies_.front().source, copies_.front().byte_count);
  }

 private:
  struct SharedState {
    std::barrier<> barrier{kThreadCount};
    uint64_t phase_tokens[2] = {};
    std::vector<std::atomic<uint64_t>> ballots = std::vector<std::atomic<uint64_t>>(1 << 14);
  };

  struct Copy {
    void* destination;
    const void* source;
    size_t byte_count;
    int group;
  };

  HostBlock(SharedState& shared, int thread_index, int dropped_barrier)
      : shared_(shared), thread_index_(thread_index), dropped_barrier_(dropped_barrier) {}

  SharedState& shared_;
  int thread_index_;
  int dropped_barrier_;
  int barrier_count_ = 0;
  int phase_ = 0;
  int ballot_count_ = 0;
  int group_count_ = 0;
  std::deque<Copy> copies_;
};

}  // namespace radioformer
