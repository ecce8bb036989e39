// Laying activations out for matrices with sub-scales. The cells are those of int_operands.h, with other factors.
#pragma once

#include "int_operands.h"

namespace tokenloom {
namespace {

constexpr int kGroupBlocks = kGroupColumns / kGroupBlock, kGroupSteps = kGroupColumns / kLanes;

struct GroupFactors {
  union {
    uint32_t seeds[2];  // with centred codes: what the sum of each step, or of both, starts from
    float total_scale;  // with sub-minimums
  };
  float scale;
  // Block i of a group holds the totals of two sub-blocks' activations: those of `first_of_pair(i)` and of two later.
  int16_t totals[2];
};
static_assert(sizeof(GroupFactors) == kCellBytes);

constexpr int first_of_pair(int i) { return i / 2 * 4 + i % 2; }

// Without a dot-product instruction, x86 sums each half of a lane in 16 bits, and the instruction that adds the halves
// applies the sub-scale for nothing. Codes of 8 bits are too wide for that.
constexpr bool scales_halves(int bits) { return narrow_quads(4) > 0 && bits <= 7; }

// If so, a panel may give the halves of a lane to the two sub-blocks of a block, and widen them both at once.
constexpr bool pairs_sub_blocks(int bits, int sub_block) { return scales_halves(bits) && bits <= 4 && sub_block == 16; }

// Where the dot product takes whole bytes, a panel may instead hold the narrowest codes times their sub-scales. Centred
// ones run from -124 to 128, and are stored plus kFoldedCentre.
constexpr bool folds_sub_scales(int bits) { return !kSignedBytes && !narrow_quads(4) && bits <= 3; }
constexpr int kFoldedCentre = 127;

// Whether a block's two steps are summed together, for centred codes.
constexpr bool is_one_run(int bits, int sub_block) {
  return sub_block == kGroupBlock && (!scales_halves(bits) || bits <= 5);
}

// Marks the columns of a step that meet the high halves of lanes.
INLINE U high_halves() {
  static constexpr uint32_t kHigh[kLanes] = {0, 0, ~0u, ~0u, 0, 0, ~0u, ~0u, 0, 0, ~0u, ~0u, 0, 0, ~0u, ~0u};
  return load_words(kHigh);
}

// The bits of the magnitude that a step needs to be rounded to 127. With 7-bit values that is seldom more than its
// largest: so much that each half's eight products, whatever the weights and the rounding, fit a 16-bit sum.
INLINE U reach_of(F step, int code_bits) {
  const U magnitudes = bits_of(abs(step));
  if (code_bits != 7) return magnitudes;
  const U high = magnitudes & high_halves();
  const F sums = max(splat(sum_of(as_float(high))), splat(sum_of(as_float(magnitudes ^ high))));
  return max(magnitudes, bits_of(abs(sums * (127.0f / (32767 / kLargest7BitValue - 4)))));
}

// The sums of a step's values that meet the low and the high halves of lanes.
struct HalfSums {
  int32_t low, high;
};

INLINE HalfSums half_sums(U values) {
  const int32_t both = sum_of(values + (((values << 16) - values) & high_halves()));
  const int32_t low = static_cast<int16_t>(both);
  return {low, (both - low) >> 16};
}

// Rounds one group's totals to 16 bits, which adds far less error than rounding the activations did.
INLINE void store_totals(const float (&totals)[kLanes], int count, uint8_t* cell, int block_bytes) {
  const float scale = __builtin_bit_cast(float, max_of(bits_of(abs(load(totals))))) * (1.0f / 32767);
  uint32_t rounded[kLanes];
  store(rounded, nearest_int(load(totals) * inverse_of(scale)));
  reinterpret_cast<GroupFactors*>(cell)->total_scale = scale;
  for (int i = 0; i < count / 2; ++i, cell += block_bytes) {
    for (int j = 0; j < 2; ++j)
      reinterpret_cast<GroupFactors*>(cell)->totals[j] = static_cast<int16_t>(rounded[first_of_pair(i) + 2 * j]);
  }
}

// As `quantise`. For a panel that pairs sub-blocks, the two steps of a block are interleaved, two values at a time.
template <class StoreStep>
INLINE void quantise_groups(const float* row, const Operands o, uint32_t centre, uint8_t* cell, int stride,
                            StoreStep store_step) {
  const bool paired = !is_direct(o) && pairs_sub_blocks(o.code_bits, o.sub_block),
             folded = !is_direct(o) && folds_sub_scales(o.code_bits);
  const bool whole = o.sub_block == kGroupBlock, one_run = folded || is_one_run(o.code_bits, o.sub_block);
  if (folded) centre = kFoldedCentre;
  const auto seed_of = [&](HalfSums sums) INLINED { return (-centre * sums.low & 0xffff) | -centre * sums.high << 16; };
  for (const float* end = row + o.columns; row < end; row += kGroupColumns) {
    uint32_t largest[kLanes] = {};
    for (int b = 0; b < kGroupBlocks; ++b) {
      const float* block = row + b * kGroupBlock;
      largest[b] = max_of(max(reach_of(load(block), o.code_bits), reach_of(load(block + kLanes), o.code_bits)));
    }
    float scales[kLanes], inverses[kLanes], totals[kLanes] = {};
    store(scales, as_float(load_words(largest)) * (1.0f / 127));
    store(inverses, select(load(scales) > 0.0f, splat(1.0f) / load(scales), F{}));

    uint8_t* const first = cell;
    for (int b = 0; b < kGroupBlocks; ++b, cell += stride) {
      GroupFactors& factors = *reinterpret_cast<GroupFactors*>(cell);
      U values[2], surplus[2];
      UNROLL for (int s = 0; s < 2; ++s) {
        prefetch(row, sizeof(float) * (kGroupColumns + b * kGroupBlock + s * kLanes));
        values[s] = nearest_int(load(row + b * kGroupBlock + s * kLanes) * inverses[b]);
        surplus[s] = store_step(cell, values[s]);
      }
      const bool together = o.centre ? one_run : whole;
      if (together) values[0] = values[0] + values[1], surplus[0] = surplus[0] + surplus[1];
      const auto total = [&](int s) INLINED { return static_cast<int32_t>(sum_of(values[s])); };
      factors.scale = scales[b];
      UNROLL for (int s = 0; s < 2; ++s) {
        if (s && together) break;
        if (!o.centre) {
          totals[whole ? b : 2 * b + s] = static_cast<float>(total(s)) * scales[b];
        } else if (!scales_halves(o.code_bits)) {
          factors.seeds[s] = kRounderBits - centre * total(s) - sum_of(surplus[s]);
        } else {
          factors.seeds[s] = seed_of(paired ? HalfSums{total(0), total(1)} : half_sums(values[s]));
        }
      }
      if (!paired) continue;
      typedef uint16_t Twos __attribute__((vector_size(kCellBytes)));
      const Twos x = read<Twos>(cell - stride), y = read<Twos>(cell);
      write(cell - stride, __builtin_shufflevector(x, y, 0, 8, 1, 9, 2, 10, 3, 11));
      write(cell, __builtin_shufflevector(x, y, 4, 12, 5, 13, 6, 14, 7, 15));
    }
    if (!o.centre) store_totals(totals, kGroupColumns / o.sub_block, first, (cell - first) / kGroupBlocks);
  }
}

}  // namespace
}  // namespace tokenloom
