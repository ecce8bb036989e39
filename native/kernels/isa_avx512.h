// Primitives for AVX-512 F, BW, DQ and VL, with VNNI and BF16 when compiled for them.
#pragma once

#include <immintrin.h>

#define TOKENLOOM_PART_BYTES 64
#include "part.h"

namespace tokenloom {
namespace {

constexpr int kFloatTiles = 4, kFloatBand = 6, kLoneTiles = 4;
// Ice Lake loads only about one vector for every two dot products, so their register tiles are shaped to need few.
#if defined(__AVX512VNNI__) && !defined(TOKENLOOM_AMX)
constexpr int kIntTiles = 4, kDirectBand = 8;
constexpr int widest_band(int) { return 3; }
#else
constexpr int kIntTiles = 2, kDirectBand = 4;
constexpr int widest_band(int) { return 6; }
#endif
constexpr int kAttentionSums = 24, kAttentionRows = 6;

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats from_halves(const uint8_t* p) { return _mm512_cvtph_ps(read<__m256i>(p)); }
INLINE void to_halves(uint8_t* p, Floats x) { write(p, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
INLINE Words from_bytes(const uint8_t* p) { return (Words)_mm512_cvtepu8_epi32(read<__m128i>(p)); }
INLINE Shorts shorts_from_bytes(const uint8_t* p) { return (Shorts)_mm512_cvtepi8_epi16(read<__m256i>(p)); }
INLINE void to_shorts(uint8_t* p, Words x) { write(p, _mm512_cvtepi32_epi16((__m512i)x)); }
INLINE void to_bytes(uint8_t* p, Words x) { write(p, _mm512_cvtepi32_epi8((__m512i)x)); }

INLINE Words look_up(const uint8_t* table, Words indices) {
  return (Words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(read<__m128i>(table)), (__m512i)indices);
}

// Each sums neighbouring products. The first operand of `multiply_bytes` is unsigned.
INLINE Shorts multiply_bytes(Words a, Words b) { return (Shorts)_mm512_maddubs_epi16((__m512i)a, (__m512i)b); }
INLINE Words multiply_shorts(Shorts a, Shorts b) { return (Words)_mm512_madd_epi16((__m512i)a, (__m512i)b); }
INLINE Shorts multiply_signed_bytes(Words a, Words b) {
  const __m512i signed_b =
      _mm512_mask_sub_epi8((__m512i)b, _mm512_movepi8_mask((__m512i)a), _mm512_setzero_si512(), (__m512i)b);
  return multiply_bytes((Words)_mm512_abs_epi8((__m512i)a), (Words)signed_b);
}

INLINE Words pick_bytes(Words bytes, Words picks) { return (Words)_mm512_shuffle_epi8((__m512i)bytes, (__m512i)picks); }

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

#include "dot_x86.h"
