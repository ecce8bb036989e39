// Sixteen virtual lanes, made of as many hardware vectors as that takes. Kernels are written against these alone.
#pragma once

#if defined(TOKENLOOM_PORTABLE)
#include "isa_portable.h"
#elif defined(__AVX512F__)
#include "isa_avx512.h"
#elif defined(__AVX2__)
#include "isa_avx2.h"
#else
#include "isa_neon.h"
#endif

namespace tokenloom {
namespace {

template <class Part>
struct Lanes {
  Part part[kParts];
};
using F = Lanes<Floats>;
using U = Lanes<Words>;
using Mask = Lanes<Ints>;

#define EACH_PART(Result, expression)                                  \
  Result result;                                                       \
  UNROLL for (int i = 0; i < kParts; ++i) result.part[i] = expression; \
  return result

INLINE F splat(float x) { EACH_PART(F, x - Floats{}); }
INLINE U splat(uint32_t x) { EACH_PART(U, x - Words{}); }

#define OPERATOR(Result, Type, Scalar, op)                                                 \
  INLINE Result operator op(Type a, Type b) { EACH_PART(Result, a.part[i] op b.part[i]); } \
  INLINE Result operator op(Type a, Scalar b) { return a op splat(b); }
OPERATOR(F, F, float, +)
OPERATOR(F, F, float, -)
OPERATOR(F, F, float, *)
OPERATOR(F, F, float, /)
OPERATOR(Mask, F, float, <)
OPERATOR(Mask, F, float, >)
OPERATOR(U, U, uint32_t, +)
OPERATOR(U, U, uint32_t, -)
OPERATOR(U, U, uint32_t, &)
OPERATOR(U, U, uint32_t, |)
OPERATOR(U, U, uint32_t, ^)
#undef OPERATOR

INLINE U operator<<(U a, int bits) { EACH_PART(U, a.part[i] << bits); }
INLINE U operator>>(U a, int bits) { EACH_PART(U, a.part[i] >> bits); }
INLINE U operator>>(U a, U bits) { EACH_PART(U, a.part[i] >> bits.part[i]); }
INLINE U bits_of(F a) { EACH_PART(U, (Words)a.part[i]); }
INLINE F as_float(U a) { EACH_PART(F, (Floats)a.part[i]); }
INLINE F to_float(U a) { EACH_PART(F, __builtin_convertvector((Ints)a.part[i], Floats)); }  // lanes are signed
INLINE F fma(F a, F b, F c) { EACH_PART(F, fma(a.part[i], b.part[i], c.part[i])); }
INLINE F select(Mask m, F a, F b) { EACH_PART(F, m.part[i] ? a.part[i] : b.part[i]); }
INLINE F abs(F a) { return as_float(bits_of(a) & 0x7fffffffu); }

// Both give `b` when either is NaN.
INLINE F max(F a, F b) { EACH_PART(F, a.part[i] > b.part[i] ? a.part[i] : b.part[i]); }
INLINE F min(F a, F b) { EACH_PART(F, a.part[i] < b.part[i] ? a.part[i] : b.part[i]); }
// Against a constant that it knows, GCC 12 would compare and blend.
INLINE F bound(float x) {
  asm("" : "+r"(x));
  return splat(x);
}
INLINE F clamp(F x, float low, float high) { return min(bound(high), max(bound(low), x)); }
INLINE U max(U a, U b) { EACH_PART(U, a.part[i] > b.part[i] ? a.part[i] : b.part[i]); }

template <class Part>
INLINE Lanes<Part> pinned(Lanes<Part> x) {
  EACH_PART(Lanes<Part>, pinned(x.part[i]));
}

INLINE F load(const float* p) { EACH_PART(F, read<Floats>(p + i * kPartLanes)); }
INLINE U load_words(const void* p) { EACH_PART(U, read<Words>(static_cast<const uint8_t*>(p) + i * sizeof(Words))); }
INLINE F load_halves(const uint8_t* p) { EACH_PART(F, from_halves(p + 2 * i * kPartLanes)); }
// Sixteen E4M3 floats, divided by kE4m3Unit: their bits, in place in a float16. NaN is read as 480.
constexpr float kE4m3Unit = 256;
INLINE F load_e4m3(const uint8_t* p) {
  uint8_t halves[2 * kLanes];
#if TOKENLOOM_PART_BYTES == 64
  write(halves, _mm256_slli_epi16(_mm256_cvtepi8_epi16(read<__m128i>(p)), 7) & _mm256_set1_epi32(0xbf80bf80));
#else
  UNROLL for (int i = 0; i < kLanes; i += 2 * kPartLanes)
      write(halves + 2 * i, (Wrapping)shorts_from_bytes(p + i) << 7 & 0xbf80);
#endif
  return load_halves(halves);
}
// The same for 32, in fewer instructions where a vector holds them all as float16.
INLINE void load_e4m3(const uint8_t* p, F (&both)[2]) {
#if TOKENLOOM_PART_BYTES == 64
  const __m512i halves = (__m512i)((Wrapping)shorts_from_bytes(p) << 7 & 0xbf80);
  both[0] = {{_mm512_cvtph_ps(_mm512_castsi512_si256(halves))}};
  both[1] = {{_mm512_cvtph_ps(_mm512_extracti64x4_epi64(halves, 1))}};
#else
  both[0] = load_e4m3(p), both[1] = load_e4m3(p + kLanes);
#endif
}
INLINE U load_bytes(const uint8_t* p) { EACH_PART(U, from_bytes(p + i * kPartLanes)); }
INLINE U look_up(const uint8_t* table, U indices) { EACH_PART(U, look_up(table, indices.part[i])); }

template <class Part>
INLINE void store(void* p, Lanes<Part> x) {
  UNROLL for (int i = 0; i < kParts; ++i) write(static_cast<uint8_t*>(p) + i * sizeof(Part), x.part[i]);
}
INLINE void store_halves(uint8_t* p, F x) {
  UNROLL for (int i = 0; i < kParts; ++i) to_halves(p + 2 * i * kPartLanes, x.part[i]);
}
INLINE void store_bytes(uint8_t* p, U x) {
  UNROLL for (int i = 0; i < kParts; ++i) to_bytes(p + i * kPartLanes, x.part[i]);
}
INLINE void store_shorts(int16_t* p, U x) {
  UNROLL for (int i = 0; i < kParts; ++i) to_shorts(reinterpret_cast<uint8_t*>(p + i * kPartLanes), x.part[i]);
}

// The first `count` lanes, if that is fewer than all; the others load as `fill`.
INLINE F load(const float* p, int count, float fill = 0) {
  if (__builtin_expect(count >= kLanes, 1)) return load(p);
  float lanes[kLanes];
  store(lanes, splat(fill));
  __builtin_memcpy(lanes, p, sizeof(float) * (count & (kLanes - 1)));
  return load(lanes);
}
INLINE void store(float* p, F x, int count) {
  if (__builtin_expect(count >= kLanes, 1)) return store(p, x);
  float lanes[kLanes];
  store(lanes, x);
  __builtin_memcpy(p, lanes, sizeof(float) * (count & (kLanes - 1)));
}

INLINE F lane_numbers() {
  static constexpr float kNumbers[kLanes] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load(kNumbers);
}

// The one order of every reduction across lanes: lane i meets i + 8, then i + 4, i + 2 and i + 1.
template <class Part, class Combine>
INLINE auto reduce(Lanes<Part> x, Combine combine) {
#if TOKENLOOM_PART_BYTES == 64
  const auto eight = combine(__builtin_shufflevector(x.part[0], x.part[0], 0, 1, 2, 3, 4, 5, 6, 7),
                             __builtin_shufflevector(x.part[0], x.part[0], 8, 9, 10, 11, 12, 13, 14, 15));
#elif TOKENLOOM_PART_BYTES == 32
  const auto eight = combine(x.part[0], x.part[1]);
#endif
#if TOKENLOOM_PART_BYTES == 16
  auto four = combine(combine(x.part[0], x.part[2]), combine(x.part[1], x.part[3]));
#else
  auto four =
      combine(__builtin_shufflevector(eight, eight, 0, 1, 2, 3), __builtin_shufflevector(eight, eight, 4, 5, 6, 7));
#endif
  four = combine(four, __builtin_shufflevector(four, four, 2, 3, 0, 1));
  return combine(four, __builtin_shufflevector(four, four, 1, 0, 3, 2))[0];
}

template <class Part>
INLINE auto sum_of(Lanes<Part> x) {
  return reduce(x, [](auto a, auto b) INLINED { return a + b; });
}
template <class Part>
INLINE auto max_of(Lanes<Part> x) {
  return reduce(x, [](auto a, auto b) INLINED { return a > b ? a : b; });
}

template <int Bits>
INLINE U dot(U sum, const U (&codes)[dot_quads(Bits)], const uint8_t* cell) {
  constexpr int kQuads = dot_quads(Bits);
  UNROLL for (int i = 0; i < kParts; ++i) {
    Words parts[kQuads];
    UNROLL for (int q = 0; q < kQuads; ++q) parts[q] = codes[q].part[i];
    sum.part[i] = dot<Bits>(sum.part[i], parts, cell);
  }
  return sum;
}

template <int Bits>
INLINE U for_dot(U codes) {
  return Bits == 8 && kSignedBytes ? codes ^ 0x80808080u : codes;
}

// These three are templates since only some instruction sets have them.
template <int Bits, class Part>
INLINE U widen(Lanes<Part> narrow) {
  EACH_PART(U, widen(narrow.part[i]));
}
template <class Part>
INLINE U widen_by(Lanes<Part> narrow, U factors) {
  EACH_PART(U, widen_by(narrow.part[i], factors.part[i]));
}
template <int Bias, class Part>
INLINE U spread_bytes(Lanes<Part> bytes, size_t index, bool paired) {
  EACH_PART(U, spread_bytes(bytes.part[i], index, paired, Bias));
}

INLINE U dot_shorts(U sum, U pairs, const int16_t* pair) {
  EACH_PART(U, dot_shorts(sum.part[i], (Shorts)pairs.part[i], pair));
}

#if defined(TOKENLOOM_DOT_PAIRS)
INLINE F dot_pairs(U a, U b, F sum) { EACH_PART(F, dot_pairs(a.part[i], b.part[i], sum.part[i])); }
#endif
#undef EACH_PART

// Adding 1.5 * 2^23 rounds a float below 2^22 to the nearest even integer, and leaves that integer in the low bits.
constexpr float kRounder = 0x1.8p23f;
constexpr uint32_t kRounderBits = 0x4b400000;
constexpr float kInfinity = __builtin_inff();

INLINE F nearest(F x) { return (x + kRounder) - kRounder; }
INLINE U nearest_int(F x) { return bits_of(x + kRounder) - kRounderBits; }

INLINE float inverse_of(float scale) { return scale > 0 ? 1 / scale : 0; }

INLINE int least(int a, int b) { return a < b ? a : b; }
INLINE int most(int a, int b) { return a > b ? a : b; }

// The address may lie outside any allocation.
INLINE void prefetch(const void* base, size_t offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + offset), 0, 3);
}

// The same pointer, but the compiler no longer knows it, and so loads again where it would have copied a register.
// Copies compete with the arithmetic for ports; loads do not.
template <class T>
INLINE T* afresh(T* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

// Calls `f.template operator()<count>()`, for a count from 1 to Max.
template <int Max, class Function>
INLINE void with_count(int count, Function f) {
  if constexpr (Max > 1) {
    if (count < Max) return with_count<Max - 1>(count, f);
  }
  f.template operator()<Max>();
}

}  // namespace
}  // namespace tokenloom
