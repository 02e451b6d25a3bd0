// What every kernel needs from the process: element types, threads, memory and the instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

namespace lf {

using Index = std::int64_t;

// In the order of DTYPES in lapgan_fast/backends.py.
enum class DType : int { f32, f64, f16, bf16, u8, i16, i8, u16, i32 };

// The bytes of one element.
Index size_of(DType dtype);

// Runs task(context, index, worker) for every index below count, with worker < threads. Which worker takes
// which index varies between runs, so a result may depend on the index alone.
void run_tasks(Index count, int threads, void (*task)(const void*, Index, int), const void* context);

template <class Task>
void parallel_for(Index count, int threads, const Task& task) {
  run_tasks(
      count, threads, [](const void* t, Index i, int worker) { (*static_cast<const Task*>(t))(i, worker); }, &task);
}

// Asks the system to back this memory with huge pages. Faulting in small pages would take longer than our arithmetic.
void prefer_huge_pages(void* data, Index bytes);

// Uninitialised memory on a cache-line boundary.
class Memory {
 public:
  Memory() = default;
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  ~Memory();
  // Returns at least this many bytes. The contents are lost when the memory has to grow.
  char* reserve(Index bytes);
  // Frees the memory if it is larger than `most_bytes`.
  void trim(Index most_bytes);

 private:
  char* data_ = nullptr;
  Index bytes_ = 0;
};

// The kernels are compiled once per instruction set, each in a namespace of that name.
#if defined(__x86_64__)
#define LF_EACH_ISA(X) X(baseline) X(avx2) X(avx512)
#else
#define LF_EACH_ISA(X) X(baseline)
#endif

// An instruction set is known by its position in LF_EACH_ISA. A CPU that has one has all before it too.
int supported_instruction_sets();
// The position of the instruction set whose kernels run. It starts as the best that the CPU has.
int current_instruction_set();
void set_instruction_set(int position);
// Whether the CPU has dot products of bytes for vectors of this width: AVX-VNNI for 32, and AVX512-VNNI for 64.
bool has_vnni(int vector_bytes);

}  // namespace lf
