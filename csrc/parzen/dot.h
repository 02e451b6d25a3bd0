// The one primitive of the integer products: each 32-bit lane of a sum gains a short dot product.
#pragma once

#include "simd.h"

namespace lf::LF_ISA {

// Unsigned, so that sums wrap around. A result is exact whenever it fits in 32 bits, even if a partial sum did not.
using Lanes = Vec<std::uint32_t>;

// Four unsigned bytes times four signed ones. This is the portable twin of VNNI's instruction.
struct PortableDot {
  static constexpr int kValues = 4;
  static LF_INLINE Lanes add(Lanes sum, Lanes unsigned_bytes, Lanes signed_bytes) {
    LF_UNROLL for (int byte = 0; byte < kValues; ++byte) {
      const Lanes left = (unsigned_bytes >> (8 * byte)) & 255;
      // Moving the byte to the top and back extends its sign.
      const auto right = bit_cast<Vec<std::int32_t>>(signed_bytes << (24 - 8 * byte)) >> 24;
      sum += left * bit_cast<Lanes>(right);
    }
    return sum;
  }
};

#if defined(__AVX512BW__) || (defined(__AVX2__) && LF_VECTOR_BYTES == 32)
// Two 16-bit values times two others. Without VNNI, the instruction for bytes saturates, so it would not be exact.
struct WordDot {
  static constexpr int kValues = 2;
  static LF_INLINE Lanes add(Lanes sum, Lanes left, Lanes right) {
#ifdef __AVX512BW__
    sum += bit_cast<Lanes>(_mm512_madd_epi16(bit_cast<__m512i>(left), bit_cast<__m512i>(right)));
#else
    sum += bit_cast<Lanes>(_mm256_madd_epi16(bit_cast<__m256i>(left), bit_cast<__m256i>(right)));
#endif
    // Left alone, the compiler regroups these additions, and then runs out of registers.
    asm("" : "+v"(sum));
    return sum;
  }
};

// VNNI's instruction. It is in assembly, because a compiler that was told of VNNI could use it elsewhere, on CPUs that
// lack it.
struct VnniDot {
  static constexpr int kValues = 4;
  static LF_INLINE Lanes add(Lanes sum, Lanes unsigned_bytes, Lanes signed_bytes) {
#ifdef __AVX512BW__
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(unsigned_bytes), "v"(signed_bytes));
#else
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(unsigned_bytes), "x"(signed_bytes));
#endif
    return sum;
  }
};

// Calls f with the fastest of the above that this CPU has.
template <class F>
auto with_dot(const F& f) {
  return has_vnni(LF_VECTOR_BYTES) ? f(VnniDot{}) : f(WordDot{});
}
#else
template <class F>
auto with_dot(const F& f) {
  return f(PortableDot{});
}
#endif

}  // namespace lf::LF_ISA
