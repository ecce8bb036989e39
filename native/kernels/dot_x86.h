// Integer dot products for x86, over an isa_*.h header's vector width.
#pragma once

namespace tokenloom {
namespace {

#if defined(__AVX512VNNI__) || defined(TOKENLOOM_AVX_VNNI)
constexpr int dot_class(int) { return 4; }
constexpr int dot_quads(int) { return 1; }
constexpr int narrow_quads(int) { return 0; }
constexpr bool kSignedBytes = false;

// In assembly because GCC 12 copies the accumulator around the intrinsic, and reorders it into dependent chains.
// Operands are registers only, which is the form that the tests emulate on CPUs without the instruction.
template <int Bits>
INLINE Words dot(Words sum, const Words (&codes)[1], const uint8_t* cell) {
  const Words operands = Words{} + read<uint32_t>(cell);
#if defined(TOKENLOOM_AVX_VNNI)
  asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(codes[0]), "x"(operands));
#else
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes[0]), "v"(operands));
#endif
  return sum;
}
#else
// A 16-bit sum holds eight results of `multiply_bytes` for codes of up to 4 bits, four for 5 bits, two for 6 bits, and
// one for the magnitudes of signed bytes.
constexpr int dot_class(int bits) { return bits < 4 ? 4 : bits; }
constexpr int dot_quads(int bits) { return bits == 6 ? 2 : 1; }
constexpr int narrow_quads(int bits) { return bits <= 4 ? 8 : bits == 5 ? 4 : 0; }
constexpr bool kSignedBytes = true;

INLINE Words widen(Words narrow) { return multiply_shorts((Shorts)narrow, Shorts{} + 1); }

template <int Bits>
INLINE Words dot(Words sum, const Words (&codes)[dot_quads(Bits)], const uint8_t* cell) {
  const auto operands = [&](int q) INLINED { return Words{} + read<uint32_t>(cell + 4 * q); };
  if constexpr (Bits == 8) {
    return pinned(sum + widen((Words)multiply_signed_bytes(codes[0], operands(0))));
  } else if constexpr (Bits == 6) {
    return pinned(sum + widen((Words)(multiply_bytes(codes[0], operands(0)) + multiply_bytes(codes[1], operands(1)))));
  } else {
    typedef uint16_t Wrapping __attribute__((vector_size(TOKENLOOM_PART_BYTES)));
    return pinned((Words)((Wrapping)sum + (Wrapping)multiply_bytes(codes[0], operands(0))));
  }
}
#endif

INLINE uint64_t ticks() { return __rdtsc(); }

}  // namespace
}  // namespace tokenloom
