// Primitives for NEON with the dot-product extension, and with i8mm when compiled for it.
#pragma once

#include <arm_neon.h>

#define TOKENLOOM_PART_BYTES 16
#include "part.h"

namespace tokenloom {
namespace {

constexpr int kFloatTiles = 1, kFloatBand = 5, kLoneTiles = 2, kIntTiles = 1, kDirectBand = 2, kDirectTokens = 2;
constexpr int widest_band(int) { return 4; }
constexpr int kAttentionSums = 5, kAttentionRows = 5;

constexpr int dot_class(int bits) { return bits == 8 ? 8 : 6; }
constexpr int dot_quads(int) { return 4; }
constexpr int narrow_quads(int) { return 0; }
constexpr bool kSignedBytes = true;

INLINE Floats fma(Floats a, Floats b, Floats c) {
  return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}
INLINE Floats from_halves(const uint8_t* p) { return (Floats)vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(p))); }
INLINE void to_halves(uint8_t* p, Floats x) { vst1_u8(p, vreinterpret_u8_f16(vcvt_f16_f32((float32x4_t)x))); }
INLINE Words from_bytes(const uint8_t* p) {
  return (Words)vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(read<uint32_t>(p)))));
}
INLINE Shorts shorts_from_bytes(const uint8_t* p) { return (Shorts)vmovl_s8(read<int8x8_t>(p)); }
INLINE void to_shorts(uint8_t* p, Words x) { write(p, vmovn_u32((uint32x4_t)x)); }

INLINE void to_bytes(uint8_t* p, Words x) {
  const uint16x4_t shorts = vmovn_u32((uint32x4_t)x);
  write(p, vget_lane_u32(vreinterpret_u32_u8(vmovn_u16(vcombine_u16(shorts, shorts))), 0));
}

INLINE Words look_up(const uint8_t* table, Words indices) {
  return (Words)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)indices);
}

template <int Bits>
INLINE Words dot(Words sum, const Words (&codes)[4], const uint8_t* cell) {
  const int8x16_t operands = vreinterpretq_s8_u8(vld1q_u8(cell));
  int32x4_t total = vdotq_laneq_s32((int32x4_t)sum, (int8x16_t)codes[0], operands, 0);
  total = vdotq_laneq_s32(total, (int8x16_t)codes[1], operands, 1);
  total = vdotq_laneq_s32(total, (int8x16_t)codes[2], operands, 2);
  return (Words)vdotq_laneq_s32(total, (int8x16_t)codes[3], operands, 3);
}

INLINE Words dot_shorts(Words sum, Shorts pairs, const int16_t* pair) {
  const int16x4_t factors = vreinterpret_s16_u32(vdup_n_u32(read<uint32_t>(pair)));
  const int32x4_t first = vmlal_lane_s16((int32x4_t)sum, vmovn_s32((int32x4_t)pairs), factors, 0);
  return (Words)vmlal_lane_s16(first, vshrn_n_s32((int32x4_t)pairs, 16), factors, 1);
}

#if defined(__ARM_FEATURE_MATMUL_INT8)
// Adds the four dot products of the two halves of `a` with the two halves of `b`.
INLINE Words dot_square(Words sum, Words a, Words b) {
  return (Words)vmmlaq_s32((int32x4_t)sum, (int8x16_t)a, (int8x16_t)b);
}
#endif

INLINE uint64_t ticks() {
  uint64_t count;
  asm volatile("isb\n\tmrs %0, cntvct_el0" : "=r"(count));
  return count;
}

}  // namespace
}  // namespace tokenloom
