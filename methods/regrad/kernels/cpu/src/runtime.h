// Threads and memory, both borrowed from the caller.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <new>
#include <thread>
#include <vector>

struct Runtime {
  // GOMP_parallel of the OpenMP runtime that torch has loaded, or null. A second pool of threads
  // would compete with torch's, which spin for a while after each op.
  void (*parallel)(void (*)(void*), void*, unsigned, unsigned);
  // Gives 64-byte aligned memory that lives until the kernel returns. It comes from torch's
  // allocator, so that memory measurements include it.
  void (*allocator)(int64_t bytes, void** memory);
  int64_t threads;

  template <class T>
  T* allocate(int64_t count) const {
    void* memory = nullptr;
    allocator(std::max<int64_t>(count * sizeof(T), 1), &memory);
    if (!memory) throw std::bad_alloc();
    return static_cast<T*>(memory);
  }

  // Calls work(task, thread) for each task. Results must not depend on which thread takes which.
  template <class Work>
  void for_each(int64_t tasks, Work work) const {
    std::atomic<int64_t> next_task{0}, next_thread{0};
    auto drain = [&] {
      const int64_t thread = next_thread++;
      for (int64_t task; (task = next_task++) < tasks;) work(task, thread);
    };
    if (threads == 1 || tasks <= 1) return drain();
    if (parallel)
      return parallel([](void* f) { (*static_cast<decltype(drain)*>(f))(); }, &drain, threads, 0);
    std::vector<std::thread> others;
    for (int64_t i = 1; i < std::min(threads, tasks); ++i) others.emplace_back(drain);
    drain();
    for (std::thread& other : others) other.join();
  }
};

// Runs the work of an exported function, and returns what abi.py expects: 1 if memory ran out.
template <class Work>
int status_of(Work work) {
  try {
    work();
    return 0;
  } catch (const std::bad_alloc&) {
    return 1;
  }
}

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// An array for each thread, on cache lines of its own.
template <class T>
class PerThread {
 public:
  PerThread(const Runtime& runtime, int64_t count)
      : stride_(ceil_div(count, 64) * 64), data_(runtime.allocate<T>(stride_ * runtime.threads)) {}
  T* operator[](int64_t thread) const { return data_ + thread * stride_; }

 private:
  int64_t stride_;
  T* data_;
};

// Call before filling a new tensor. malloc often takes a large block fresh from the system, and
// faulting that in by small pages can take longer than computing its contents.
inline void prefer_huge_pages(float* data, int64_t count) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPage = 2 << 20, kLarge = 4 << 20;
  const uintptr_t start = reinterpret_cast<uintptr_t>(data), end = start + count * sizeof(float);
  const uintptr_t first = (start + kPage - 1) / kPage * kPage;
  if (data && end - start >= kLarge)
    madvise(reinterpret_cast<void*>(first), end / kPage * kPage - first, MADV_HUGEPAGE);
#endif
}
