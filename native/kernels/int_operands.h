// Laying activations out for the integer kernels. Within a band, a token's block is a cell of Factors, then one cell
// of 16 values per step.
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

// Sixteen blocks at a time, in passes, so that their scales share a vector and no block waits on the one before.
// `store_step(cell, values)` moves on to a step's cell and fills it. It returns what those values add to an integer
// sum whatever the codes are.
template <class StoreStep>
INLINE void quantise(const float* row, const Operands o, uint32_t centre, uint8_t* cell, int stride,
                     StoreStep store_step) {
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
      U sums{}, surplus{};
      each_vector(b, [&](F x, int column) INLINED {
        prefetch(row, sizeof(float) * (column + kLanes * o.block));
        const U values = nearest_int(x * inverses[b]);
        surplus = surplus + store_step(cell, values);
        sums = sums + values;
      });
      const uint32_t sum = sum_of(sums);
      write(factors, Factors{kRounderBits - centre * sum - sum_of(surplus), scales[b], -kRounder * scales[b],
                             static_cast<float>(static_cast<int32_t>(sum)) * scales[b]});
    }
  }
}

// Few tokens are multiplied straight from the packed codes. For more, it pays to unpack those into a panel first.
INLINE bool is_direct(const Operands& o) {
  return o.tokens <= (o.unpacking != Unpacking::quick ? 1 : o.code_bits == 8 ? kDirectBand : kDirectTokens);
}

// Where there are the registers for it, two tiles share the loads of a band's activations.
constexpr int direct_tiles(int tokens) { return kDirectBand > 4 && tokens > 2 ? 2 : 1; }

// Direct bands are even, and seven or eight tokens go in two if they can. Narrow sums over long blocks need registers
// for the wide ones too.
inline int int_band(const Operands& o) {
  const int bits = dot_class(o.code_bits), widest = widest_band(bits),
            bands = (o.tokens + kDirectBand - 1) / kDirectBand;
  if (is_direct(o)) return bands > 1 ? (o.tokens + bands - 1) / bands : kDirectBand;
  if (o.tokens == 7 || o.tokens == 8) return least(widest, 4);
  return kParts == 2 && narrow_quads(bits) && o.block > 32 ? least(widest, 5) : widest;
}

template <class Multiply>
INLINE void each_direct_band(const Operands& o, float* sums, Multiply multiply) {
  for (int t = 0, band = int_band(o); t < o.tokens; t += band) {
    with_count<kDirectBand>(least(band, o.tokens - t), [&]<int T>() INLINED {
      multiply.template operator()<T>(o.data + t * o.token_bytes, sums + t * kStripRows);
    });
  }
}

// Whether the values are stored in 16 bits, for panels.h's ShortPanel.
INLINE bool as_shorts([[maybe_unused]] const Operands& o) {
#if defined(TOKENLOOM_SHORT_OPERANDS)
  return o.code_bits == 8 && !is_direct(o) && !o.small_pairs;
#else
  return false;
#endif
}

inline size_t int_token_bytes(const Operands& o) {
  const size_t cells = (o.columns + kLanes - 1) / kLanes + (o.columns + o.block - 1) / o.block;
  return cells * kCellBytes * (as_shorts(o) ? 2 : 1);
}

// Calls `round(centre, first cell, stride, store_step)`, for `quantise` or its like.
template <class Round>
INLINE void lay_out(const Operands& o, int token, Round round) {
  const int band = int_band(o), place = token % band, width = least(band, o.tokens - (token - place));
  const int cell_bytes = as_shorts(o) ? 2 * kCellBytes : kCellBytes, stride = width * cell_bytes;
  uint8_t* first = o.data + (token - place) * o.token_bytes + place * cell_bytes;
#if defined(TOKENLOOM_SHORT_OPERANDS)
  if (as_shorts(o)) {
    return round(o.centre, first, stride, [&](uint8_t*& cell, U values) INLINED {
      cell += stride;
      UNROLL for (int i = 0; i < kParts; ++i) {
        const Words x = values.part[i];
        to_shorts(cell + 16 * i, x);
        values.part[i] = x * __builtin_shufflevector(x, Words{}, 2, 3, 8, 8, 6, 7, 8, 8);
      }
      return values;
    });
  }
  if (o.small_pairs && !is_direct(o)) {  // unsigned, for SmallPairPanel
    return round(0, first, stride, [&](uint8_t*& cell, U values) INLINED {
      store_bytes(cell += stride, values);
      UNROLL for (int i = 0; i < 2; ++i) write(cell + 8 * i, read<uint64_t>(cell + 8 * i) ^ 0x8080808080808080);
      return U{};
    });
  }
#endif
  round(o.centre - (o.code_bits == 8 && kSignedBytes ? 128 : 0), first, stride, [&](uint8_t*& cell, U values) INLINED {
    store_bytes(cell += stride, values);
    return U{};
  });
}

}  // namespace
}  // namespace tokenloom
