// Primitives for any CPU, in the compiler's own 16-byte vectors. The other instruction sets must equal these.
#pragma once

#define TOKENLOOM_PART_BYTES 16
#include "part.h"

namespace tokenloom {
namespace {

constexpr int kFloatTiles = 1, kFloatBand = 2, kLoneTiles = 1, kIntTiles = 1, kDirectBand = 1, kDirectTokens = 1;
constexpr int widest_band(int) { return 2; }
constexpr int kAttentionSums = 2, kAttentionRows = 2;

constexpr int dot_class(int) { return 8; }
constexpr int dot_quads(int) { return 4; }
constexpr int narrow_quads(int) { return 0; }
constexpr bool kSignedBytes = false;

#if defined(__aarch64__)
INLINE Floats fma(Floats a, Floats b, Floats c) {
  for (int i = 0; i < kPartLanes; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}
#else
// The product is exact in float64. Rounding the sum to odd there makes the second rounding, to float32, harmless.
// Inlined, it would add minutes to the build.
__attribute__((noinline)) inline Floats fma(Floats a, Floats b, Floats c) {
  typedef double Pair __attribute__((vector_size(16)));
  typedef double Quad __attribute__((vector_size(32)));
  typedef uint64_t Bits __attribute__((vector_size(16)));
  const auto fuse = [](Pair product, Pair addend) {
    const Pair sum = product + addend, part = sum - product;
    const Pair error = (product - (sum - part)) + (addend - part);
    const Bits inexact = ((Bits)(error < 0) | (Bits)(error > 0)) >> 63;
    const Bits overshot = (((Bits)sum ^ (Bits)error) >> 63) & inexact;
    return (Pair)(((Bits)sum - overshot) | inexact);
  };
  const Quad p = __builtin_convertvector(a, Quad) * __builtin_convertvector(b, Quad),
             q = __builtin_convertvector(c, Quad);
  const Pair low = fuse(Pair{p[0], p[1]}, Pair{q[0], q[1]}), high = fuse(Pair{p[2], p[3]}, Pair{q[2], q[3]});
  return __builtin_convertvector((Quad{low[0], low[1], high[0], high[1]}), Floats);
}
#endif

typedef uint16_t Halves __attribute__((vector_size(8)));

INLINE Floats from_halves(const uint8_t* p) {
  const Words h = __builtin_convertvector(read<Halves>(p), Words);
  const Words magnitude = (h & 0x7fff) << 13, exponent = h & 0x7c00;
  const Words subnormal = (Words)((Floats)(magnitude + (113 << 23)) - 0x1p-14f);
  return (Floats)((h & 0x8000) << 16 | (exponent == 0        ? subnormal
                                        : exponent == 0x7c00 ? magnitude | 0x7f800000
                                                             : magnitude + (112 << 23)));
}

INLINE void to_halves(uint8_t* p, Floats x) {
  const Words magnitude = (Words)x & 0x7fffffff;
  const Words normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const Words subnormal = (Words)((Floats)magnitude + 0.5f) - 0x3f000000;
  const Words special = magnitude > 0x7f800000 ? (magnitude >> 13 & 0x3ff) | 0x7e00 : Words{} + 0x7c00;
  const Words h = magnitude >= (143u << 23) ? special : magnitude < (113 << 23) ? subnormal : normal;
  write(p, __builtin_convertvector(h | ((Words)x >> 16 & 0x8000), Halves));
}

INLINE Words from_bytes(const uint8_t* p) { return Words{p[0], p[1], p[2], p[3]}; }
INLINE Shorts shorts_from_bytes(const uint8_t* p) {
  typedef int8_t Signed __attribute__((vector_size(8)));
  return __builtin_convertvector(read<Signed>(p), Shorts);
}

INLINE void to_shorts(uint8_t* p, Words x) { write(p, __builtin_convertvector(x, Halves)); }

INLINE void to_bytes(uint8_t* p, Words x) {
  for (int i = 0; i < kPartLanes; ++i) p[i] = static_cast<uint8_t>(x[i]);
}

// A call costs little beside sixteen loads, and inlining it everywhere would add minutes to the build.
__attribute__((noinline)) Words look_up(const uint8_t* table, Words indices) {
  Bytes bytes = (Bytes)indices;
  for (int i = 0; i < 16; ++i) bytes[i] = table[bytes[i]];
  return (Words)bytes;
}

INLINE Words dot_shorts(Words sum, Shorts pairs, const int16_t* pair) {
  return sum + (Words)(((Ints)((Words)pairs << 16) >> 16) * pair[0]) + (Words)(((Ints)pairs >> 16) * pair[1]);
}

template <int Bits>
INLINE Words dot(Words sum, const Words (&codes)[4], const uint8_t* cell) {
  for (int q = 0; q < 4; ++q) {
    const Shorts operands = (Shorts)(Words{} + read<uint32_t>(cell + 4 * q)), weights = (Shorts)codes[q];
    const Shorts even = (weights & 0xff) * ((Shorts)((Words)operands << 8) >> 8);
    const Shorts odd = (weights >> 8 & 0xff) * (operands >> 8);
    sum += (Words)(((Ints)((Words)even << 16) >> 16) + ((Ints)even >> 16));
    sum += (Words)(((Ints)((Words)odd << 16) >> 16) + ((Ints)odd >> 16));
  }
  return sum;
}

}  // namespace
}  // namespace tokenloom
