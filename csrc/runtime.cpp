#include "runtime.h"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <exception>
#include <mutex>
#include <new>
#include <stdexcept>
#include <thread>
#include <vector>

#ifdef _OPENMP
#include <omp.h>
#endif
#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace lf {
namespace {

constexpr Index kHugePage = 2 << 20;

// A forked child inherits OpenMP's pool without its threads, and would wait for them forever.
bool forked = false;
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

std::atomic<int> instruction_set{supported_instruction_sets() - 1};

// Calls work(worker) on each of `threads` threads, and waits for them all.
template <class Work>
void on_threads(int threads, const Work& work) {
#ifdef _OPENMP
  if (!forked) {
#pragma omp parallel num_threads(threads)
    work(omp_get_thread_num());
    return;
  }
#endif
  std::vector<std::thread> others;
  for (int worker = 1; worker < threads; ++worker) others.emplace_back(work, worker);
  work(0);
  for (auto& other : others) other.join();
}

}  // namespace

Index size_of(DType dtype) {
  constexpr Index sizes[] = {4, 8, 2, 2, 1, 2, 1, 2, 4};  // in the order of DType
  return sizes[static_cast<int>(dtype)];
}

void run_tasks(Index count, int threads, void (*task)(const void*, Index, int), const void* context) {
  if (threads <= 1 || count <= 1) {
    for (Index i = 0; i < count; ++i) task(context, i, 0);
    return;
  }
  // Each worker starts on its own stretch of the indices, which keeps its memory contiguous and in its own cache from
  // one call to the next, and then helps with the others'.
  struct alignas(64) Stretch {
    std::atomic<Index> next;
  };
  std::vector<Stretch> stretches(threads);
  for (int s = 0; s < threads; ++s) stretches[s].next = count * s / threads;
  std::exception_ptr failure;
  std::once_flag failed;
  on_threads(threads, [&](int worker) {
    try {
      for (int turn = 0; turn < threads; ++turn) {
        const int s = (worker + turn) % threads;
        const Index end = count * (s + 1) / threads;
        for (Index i = stretches[s].next++; i < end; i = stretches[s].next++) task(context, i, worker);
      }
    } catch (...) {
      std::call_once(failed, [&] { failure = std::current_exception(); });
    }
  });
  if (failure) std::rethrow_exception(failure);
}

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] Index bytes) {
#ifdef MADV_HUGEPAGE
  if (bytes < 2 * kHugePage) return;  // Less than that may hold no whole huge page.
  const auto start = reinterpret_cast<std::uintptr_t>(data);
  const auto first = (start + kHugePage - 1) / kHugePage * kHugePage;
  const auto last = (start + bytes) / kHugePage * kHugePage;
  madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

Memory::~Memory() { std::free(data_); }

char* Memory::reserve(Index bytes) {
  if (bytes > bytes_) {
    std::free(data_);
    data_ = static_cast<char*>(std::aligned_alloc(64, (bytes + 63) / 64 * 64));
    bytes_ = data_ ? bytes : 0;
    if (!data_) throw std::bad_alloc();
    prefer_huge_pages(data_, bytes);
  }
  return data_;
}

void Memory::trim(Index most_bytes) {
  if (bytes_ <= most_bytes) return;
  std::free(data_);
  data_ = nullptr;
  bytes_ = 0;
}

int supported_instruction_sets() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 1;
#ifndef LF_EMULATE_AVX512
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl"))
    return 2;
#endif
  return 3;
#else
  return 1;
#endif
}

bool has_vnni([[maybe_unused]] int vector_bytes) {
#if defined(__x86_64__)
  // Not every compiler knows AVX-VNNI by name. Asking the CPU is slow in a virtual machine, so it is asked once.
  static const bool has_avx_vnni = [] {
    constexpr unsigned kLeaf = 7, kSubleaf = 1, kBit = 1 << 4;
    unsigned a, b, c, d;
    return __get_cpuid_count(kLeaf, kSubleaf, &a, &b, &c, &d) && (a & kBit);
  }();
  return vector_bytes == 64 ? __builtin_cpu_supports("avx512vnni") : has_avx_vnni;
#else
  return false;
#endif
}

int current_instruction_set() { return instruction_set; }

void set_instruction_set(int position) {
  if (position < 0 || position >= supported_instruction_sets())
    throw std::invalid_argument("this CPU lacks that instruction set");
  instruction_set = position;
}

}  // namespace lf
