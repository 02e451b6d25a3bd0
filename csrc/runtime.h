// What every kernel needs from the process: element types, threads, memory and the instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

namespace lf {

using Index = std::int64_t;

// In the order of DTYPES in lapgan_fast/backends.py.
enum class DType : int { f32, f64, f16, bf16, u8, i16, i8, u16, i32 };

Index size_of(DType dtype);

// Runs task(context, index, worker) for every index below count, with worker < threads. Which worker takes
// which index varies between runs, so a result may depend on the index alone.
void run_tasks(Index count, int threads, void (*task)(const void*, Index, int), const void* context);

template <class Task>
void parallel_for(Index count, int threads, const Task& task) {
  run_tasks(
      count, threads, [](const void* t, Index i, int worker) { (*static_cast<const Task*>(t))(i, worker); }, &task);
}

// The first touch of small pages costs more than our arithmetic on them.
void prefer_huge_pages(void* data, Index bytes);

// Uninitialised memory on a cache-line boundary.
class Memory {
 public:
  Memory() = default;
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  ~Memory();
  // Does not keep the contents when it grows.
  char* reserve(Index bytes);
  // Frees it if it is larger than this.
  void trim(Index most_bytes);

 private:
  char* data_ = nullptr;
  Index bytes_ = 0;
};

// The kernels are compiled once per level, each in a namespace of that name.
#if defined(__x86_64__)
#define LF_EACH_ISA(X) X(baseline) X(avx2) X(avx512)
#else
#define LF_EACH_ISA(X) X(baseline)
#endif

// Levels are positions in LF_EACH_ISA, and a CPU that has one has all before it.
int supported_levels();
int current_level();
void set_level(int level);
// Whether the CPU has dot products of bytes for vectors of this width: AVX-VNNI for 32, and AVX512-VNNI for 64.
bool has_vnni(int vector_bytes);

}  // namespace lf
