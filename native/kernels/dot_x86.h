// Integer dot products for x86, over an isa_*.h header's vector width.
#pragma once

namespace tokenloom {
namespace {

#if defined(__AVX512VNNI__) || defined(TOKENLOOM_AVX_VNNI)
constexpr int dot_class(int) { return 4; }
constexpr int dot_quads(int) { return 1; }
constexpr int narrow_quads(int) { return 0; }
constexpr bool kSignedBytes = false;
constexpr int kDirectTokens = kDirectBand;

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

INLINE Words dot_shorts(Words sum, Shorts pairs, const int16_t* pair) {
  const Words factors = Words{} + read<uint32_t>(pair);
#if defined(TOKENLOOM_AVX_VNNI)
  asm volatile("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(pairs), "x"(factors));
#else
  asm volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(pairs), "v"(factors));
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
constexpr int kDirectTokens = 8;

INLINE Words widen_by(Words narrow, Words factors) { return multiply_shorts((Shorts)narrow, (Shorts)factors); }
INLINE Words widen(Words narrow) { return widen_by(narrow, (Words)(Shorts{} + 1)); }

// Each lane's byte `index` less `bias` in both its halves, or if `paired`, the next byte in the high one.
INLINE Words spread_bytes(Words bytes, size_t index, bool paired, int16_t bias) {
  struct Picks {
    alignas(Words) uint32_t of[2][4][kPartLanes];
  };
  static constexpr Picks kPicks = [] {
    Picks picks{};
    for (uint32_t i = 0; i < 4 * kPartLanes; ++i) {
      for (uint32_t next = 0; next < 2; ++next)
        picks.of[next][i % 4][i / 4] = 0x80008000 + i % 16 * 0x10001 + (next << 16);
    }
    return picks;
  }();
  return (Words)((Shorts)pick_bytes(bytes, read<Words>(kPicks.of[paired][index])) - bias);
}

INLINE Words dot_shorts(Words sum, Shorts pairs, const int16_t* pair) {
  return pinned(sum + multiply_shorts(pairs, (Shorts)(Words{} + read<uint32_t>(pair))));
}

template <int Bits>
INLINE Words dot(Words sum, const Words (&codes)[dot_quads(Bits)], const uint8_t* cell) {
  const auto operands = [&](int q) INLINED { return Words{} + read<uint32_t>(cell + 4 * q); };
  if constexpr (Bits == 8) {
    return pinned(sum + widen((Words)multiply_signed_bytes(codes[0], operands(0))));
  } else if constexpr (Bits == 6) {
    return pinned(sum + widen((Words)(multiply_bytes(codes[0], operands(0)) + multiply_bytes(codes[1], operands(1)))));
  } else {
    return pinned((Words)((Wrapping)sum + (Wrapping)multiply_bytes(codes[0], operands(0))));
  }
}
#endif

INLINE uint64_t ticks() { return __rdtsc(); }

}  // namespace
}  // namespace tokenloom
