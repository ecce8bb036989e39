// Primitives for AVX-512 F, BW, DQ and VL, with VNNI and BF16 when compiled for them.
#pragma once

#include <immintrin.h>

#define TOKENLOOM_PART_BYTES 64
#include "part.h"

namespace tokenloom {
namespace {

constexpr int kFloatTiles = 4, kFloatBand = 6, kIntTiles = 2, kIntBand = 6, kLoneTiles = 4;
constexpr int kAttentionVectors = 4, kAttentionRows = 6;

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats from_halves(const uint8_t* p) { return _mm512_cvtph_ps(read<__m256i>(p)); }
INLINE void to_halves(uint8_t* p, Floats x) { write(p, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
INLINE Words from_bytes(const uint8_t* p) { return (Words)_mm512_cvtepu8_epi32(read<__m128i>(p)); }
INLINE void to_bytes(uint8_t* p, Words x) { write(p, _mm512_cvtepi32_epi8((__m512i)x)); }

INLINE Words look_up(const uint8_t* table, Words indices) {
  return (Words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(read<__m128i>(table)), (__m512i)indices);
}

#if defined(__AVX512VNNI__)
constexpr int kDotQuads = 1;
constexpr bool kSignedBytes = false;

// In assembly because GCC 12 copies the accumulator around the intrinsic, and reorders it into dependent chains.
template <int Bits>
INLINE Words dot(Words sum, const Words (&codes)[1], const uint8_t* cell) {
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes[0]), "v"(Words{} + read<uint32_t>(cell)));
  return sum;
}
#else
constexpr int kDotQuads = 4;
constexpr bool kSignedBytes = true;

// See isa_avx2.h for how long maddubs results can be summed.
template <int Bits>
INLINE Words dot(Words sum, const Words (&codes)[4], const uint8_t* cell) {
  constexpr int kRun = Bits <= 5 ? 4 : Bits == 6 ? 2 : 1;
  Shorts run{};
  UNROLL for (int q = 0; q < 4; ++q) {
    __m512i w = (__m512i)codes[q], a = _mm512_set1_epi32(read<int32_t>(cell + 4 * q));
    if (Bits == 8) {
      a = _mm512_mask_sub_epi8(a, _mm512_movepi8_mask(w), _mm512_setzero_si512(), a);
      w = _mm512_abs_epi8(w);
    }
    run += (Shorts)_mm512_maddubs_epi16(w, a);
    if ((q + 1) % kRun) continue;
    sum += (Words)_mm512_madd_epi16((__m512i)run, _mm512_set1_epi16(1));
    run = Shorts{};
  }
  return sum;
}
#endif

#if defined(__AVX512BF16__)
#define TOKENLOOM_DOT_PAIRS

// Two fused multiply-adds of bfloat16 pairs, the odd elements first. Operands are registers only, which is the form
// that the tests emulate on CPUs without the instruction.
INLINE Floats dot_pairs(Words a, Words b, Floats sum) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
#endif

}  // namespace
}  // namespace tokenloom
