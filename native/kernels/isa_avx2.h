// Primitives for AVX2 with FMA and F16C.
#pragma once

#include <immintrin.h>

#define TOKENLOOM_PART_BYTES 32
#include "part.h"

namespace tokenloom {
namespace {

constexpr int kFloatTiles = 1, kFloatBand = 6, kIntTiles = 1, kIntBand = 4, kLoneTiles = 4;
constexpr int kAttentionVectors = 1, kAttentionRows = 6;
constexpr int kDotQuads = 4;
constexpr bool kSignedBytes = true;

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats from_halves(const uint8_t* p) { return _mm256_cvtph_ps(read<__m128i>(p)); }
INLINE void to_halves(uint8_t* p, Floats x) { write(p, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
INLINE Words from_bytes(const uint8_t* p) { return (Words)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(read<int64_t>(p))); }

INLINE void to_bytes(uint8_t* p, Words x) {
  const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
  write(p, _mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
}

INLINE Words look_up(const uint8_t* table, Words indices) {
  return (Words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(table)), (__m256i)indices);
}

// maddubs saturates at 16 bits, which hold four of its results for codes of up to 5 bits, two for 6 bits, and one for
// the magnitudes of signed bytes.
template <int Bits>
INLINE Words dot(Words sum, const Words (&codes)[4], const uint8_t* cell) {
  constexpr int kRun = Bits <= 5 ? 4 : Bits == 6 ? 2 : 1;
  Shorts run{};
  UNROLL for (int q = 0; q < 4; ++q) {
    const __m256i w = (__m256i)codes[q], a = _mm256_set1_epi32(read<int32_t>(cell + 4 * q));
    run += (Shorts)(Bits == 8 ? _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(a, w)) : _mm256_maddubs_epi16(w, a));
    if ((q + 1) % kRun) continue;
    sum += (Words)_mm256_madd_epi16((__m256i)run, _mm256_set1_epi16(1));
    run = Shorts{};
  }
  return sum;
}

}  // namespace
}  // namespace tokenloom
