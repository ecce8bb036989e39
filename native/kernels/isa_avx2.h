// Primitives for AVX2 with FMA and F16C, and with AVX-VNNI when compiled for it.
#pragma once

#include <immintrin.h>

#define TOKENLOOM_PART_BYTES 32
#include "part.h"

namespace tokenloom {
namespace {

constexpr int kFloatTiles = 1, kFloatBand = 6, kLoneTiles = 4, kIntTiles = 1, kDirectBand = 4;
constexpr int widest_band(int bits) { return bits <= 5 ? 6 : 4; }
constexpr int kAttentionSums = 6, kAttentionRows = 6;

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats from_halves(const uint8_t* p) { return _mm256_cvtph_ps(read<__m128i>(p)); }
INLINE void to_halves(uint8_t* p, Floats x) { write(p, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
INLINE Words from_bytes(const uint8_t* p) { return (Words)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(read<int64_t>(p))); }
INLINE Shorts shorts_from_bytes(const uint8_t* p) { return (Shorts)_mm256_cvtepi8_epi16(read<__m128i>(p)); }

INLINE void to_bytes(uint8_t* p, Words x) {
  const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
  write(p, _mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
}

INLINE void to_shorts(uint8_t* p, Words x) {
  write(p, _mm_packs_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1)));
}

INLINE Words look_up(const uint8_t* table, Words indices) {
  return (Words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(table)), (__m256i)indices);
}

// Each sums neighbouring products. The first operand of `multiply_bytes` is unsigned.
INLINE Shorts multiply_bytes(Words a, Words b) { return (Shorts)_mm256_maddubs_epi16((__m256i)a, (__m256i)b); }
INLINE Words multiply_shorts(Shorts a, Shorts b) { return (Words)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
INLINE Shorts multiply_signed_bytes(Words a, Words b) {
  return multiply_bytes((Words)_mm256_abs_epi8((__m256i)a), (Words)_mm256_sign_epi8((__m256i)b, (__m256i)a));
}

INLINE Words pick_bytes(Words bytes, Words picks) { return (Words)_mm256_shuffle_epi8((__m256i)bytes, (__m256i)picks); }

#if !defined(TOKENLOOM_AVX_VNNI)
#define TOKENLOOM_SHORT_OPERANDS

// Bytes `First` and `First + 1` of each lane, as 16-bit numbers.
template <int First>
INLINE Shorts spread_pair(Words bytes) {
  const Words picks = Words{0, 4, 8, 12, 0, 4, 8, 12} * 0x00010001 + (0x80018000 + First * 0x00010001);
  return (Shorts)pick_bytes(bytes, picks);
}
#endif

}  // namespace
}  // namespace tokenloom

#include "dot_x86.h"
