// Laying activations out for the matrix kernels.
//
// Tokens go in bands, as many as a register tile holds (the last band may be narrower), and a band is one stream of
// cells with its tokens side by side. A float cell is 16 values. An int8 block is a cell of Factors, then one cell of
// 16 values per step.
#pragma once

#include "lanes.h"

namespace tokenloom {
namespace {

constexpr int kCellBytes = 16;

// An integer sum starts at `seed`, and so ends as the bits of the float kRounder + sum. One fused multiply-add by
// `scale` and `unround` then gives sum * scale, correctly rounded, with no conversion instruction.
struct Factors {
  uint32_t seed;  // kRounderBits, less what the codes' centre adds to the sum
  float scale;    // its last two bits are clear, so that `unround` is exact
  float unround;  // -kRounder * scale
  float total;    // of the block's activations, which an offset multiplies
};
static_assert(sizeof(Factors) == kCellBytes && 255 * 127 * kMaxBlock < 1 << 22);

#if defined(TOKENLOOM_DOT_PAIRS)
constexpr bool kPairedOperands = true;
#else
constexpr bool kPairedOperands = false;  // bfloat16 activations are rounded, and then kept as float32
#endif

INLINE F round_to_bfloat16(F x) {
  const U bits = bits_of(x);
  const F rounded = as_float((bits + 0x7fffu + (bits >> 16 & 1u)) & 0xffff0000u);
  return select(abs(x) < kInfinity, rounded, x);
}

// Sixteen blocks at a time, in passes, so that their scales share a vector and no block waits on the one before.
INLINE void quantise(const float* row, const Operands o, uint8_t* cell, int stride) {
  const uint32_t centre = o.centre - (o.byte_codes && kSignedBytes ? 128 : 0);
  for (int first = 0; first < o.columns; first += kLanes * o.block) {
    const int blocks = least(kLanes, (o.columns - first + o.block - 1) / o.block);
    const auto each_vector = [&](int block, auto use) INLINED {
      const int begin = first + block * o.block, end = least(begin + o.block, o.columns);
      for (int i = begin; i < end; i += kLanes) use(load(row + i, end - i), i);
    };

    uint32_t largest[kLanes] = {};
    for (int b = 0; b < blocks; ++b) {
      U magnitudes{};  // compared as integers, so that NaN wins and reaches the scale
      each_vector(b, [&](F x, int) INLINED { magnitudes = max(magnitudes, bits_of(abs(x))); });
      largest[b] = max_of(magnitudes);
    }
    float scales[kLanes], inverses[kLanes];
    store(scales, bits_of(as_float(load_words(largest)) * (1.0f / 127)) & ~3u);
    store(inverses, select(load(scales) > 0.0f, splat(1.0f) / load(scales), F{}));

    for (int b = 0; b < blocks; ++b, cell += stride) {
      uint8_t* factors = cell;
      U sums{};
      each_vector(b, [&](F x, int column) INLINED {
        prefetch(row, sizeof(float) * (column + kLanes * o.block));
        const U values = nearest_int(x * inverses[b]);
        store_bytes(cell += stride, values);
        sums = sums + values;
      });
      const uint32_t sum = sum_of(sums);
      write(factors, Factors{kRounderBits - centre * sum, scales[b], -kRounder * scales[b],
                             static_cast<float>(static_cast<int32_t>(sum)) * scales[b]});
    }
  }
}

void prepare(const float* row, const Operands& o, int token) {
  const int band = o.kind == Operand::int8 ? kIntBand : kFloatBand;
  const int place = token % band, width = least(band, o.tokens - (token - place));
  uint8_t* cells = o.data + (token - place) * o.token_bytes;
  if (o.kind == Operand::int8) return quantise(row, o, cells + place * kCellBytes, width * kCellBytes);

  for (int i = 0; i < o.columns; i += kLanes) {
    const int cell = i / kLanes * width + place;
    const F x = o.kind == Operand::bf16 ? round_to_bfloat16(load(row + i, o.columns - i)) : load(row + i, o.columns - i);
    if (kPairedOperands && o.kind == Operand::bf16) {
      uint32_t words[kLanes];
      store(words, x);
      for (int j = 0; j < kLanes; ++j) write(cells + 32 * cell + 2 * j, static_cast<uint16_t>(words[j] >> 16));
    } else {
      store(cells + 64 * cell, x);
    }
  }
}

}  // namespace
}  // namespace tokenloom
