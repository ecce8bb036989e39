// Activations that are too large to round with their neighbours. ops/outliers.cpp chooses them, and each then adds
//   sum = fma(weight, activation, sum)
// in float32, after the product of the rest.
#pragma once

#include "decode_floats.h"
#include "formats.h"

namespace tokenloom {
namespace {

// Calls `use(first, values)` for each chunk of a row. The last is filled with zeros.
template <class Use>
INLINE void each_chunk(const float* row, int count, Use use) {
  int first = 0;
  for (; first + kOutlierChunk <= count; first += kOutlierChunk) use(first, row + first);
  if (first == count) return;
  float last[kOutlierChunk] = {};
  __builtin_memcpy(last, row + first, sizeof(float) * (count - first));
  use(first, last);
}

// Bit i is lane i's.
INLINE uint32_t lanes_set(Mask mask) {
  static constexpr uint32_t kBits[kLanes] = {1 << 0, 1 << 1, 1 << 2,  1 << 3,  1 << 4,  1 << 5,  1 << 6,  1 << 7,
                                             1 << 8, 1 << 9, 1 << 10, 1 << 11, 1 << 12, 1 << 13, 1 << 14, 1 << 15};
  return sum_of(bits_of(select(mask, as_float(load_words(kBits)), F{})));
}

float sum_magnitudes(const float* row, int count) {
  F sums{};
  each_chunk(row, count, [&](int, const float* x) INLINED {
    sums = sums + ((abs(load(x)) + abs(load(x + kLanes))) + (abs(load(x + 2 * kLanes)) + abs(load(x + 3 * kLanes))));
  });
  return sum_of(sums);
}

int set_aside(const float* row, int count, float limit, float* rest, Outlier* found, float* energy) {
  F squares{};
  int n = 0;
  each_chunk(row, count, [&](int first, const float* values) INLINED {
    F x[4];
    UNROLL for (int i = 0; i < 4; ++i) x[i] = load(values + i * kLanes);
    if (max_of(max(max(abs(x[0]), abs(x[1])), max(abs(x[2]), abs(x[3])))) > limit) {
      uint64_t places = 0;
      UNROLL for (int i = 0; i < 4; ++i) {
        const Mask over = abs(x[i]) > limit;
        places |= uint64_t{lanes_set(over)} << i * kLanes;
        x[i] = select(over, F{}, x[i]);
      }
      for (; places; places &= places - 1) {
        const int place = __builtin_ctzll(places);
        found[n++] = {first + place, 0, values[place]};
      }
    }
    UNROLL for (int i = 0; i < 4; ++i) store(rest + first + i * kLanes, x[i]);
    squares = squares + ((x[0] * x[0] + x[1] * x[1]) + (x[2] * x[2] + x[3] * x[3]));
  });
  *energy = sum_of(squares);
  return n;
}

// Each reads the weights that an outlier meets: `at(outlier)` gives a function from a tile to its column.
struct BfloatColumns {
  INLINE auto at(const Outlier& o) const {
    return [column = static_cast<size_t>(o.column)](const uint8_t* tile) INLINED {
      F even, odd;
      load_pair<Number::bf16>(tile + column / 2 * 64, 0, even, odd);
      return column % 2 ? odd : even;
    };
  }
};

template <class C>
struct CodeColumns {
  const Matrix& m;

  INLINE auto at(const Outlier& o) const {
    const size_t group = o.group, column = o.column;
    Walk walk(m);
    walk.header = group * (m.header_bytes + size_t{C::kStepBytes} * (m.group / kLanes));
    walk.codes = (group + 1) * m.header_bytes + column / kLanes * C::kStepBytes;
    walk.index = (o.column - o.group * m.group) >> __builtin_ctz(m.block);
    return [this, walk, column](const uint8_t* tile) INLINED {
      U quad;
      with_count<4>(column / 4 % 4 + 1, [&]<int Q>() INLINED { quad = C::quad(m, tile + walk.codes, Q - 1); });
      const U codes = quad >> splat(static_cast<uint32_t>(column % 4 * 8)) & 0xffu;
      const F scale = walk.scale(m, tile);
      if (m.offset == Offset::minimum) return fma(scale, to_float(codes), walk.offset(m, tile, scale));
      return scale * to_float(codes - (m.offset == Offset::centre ? splat(uint32_t{1} << (C::kBits - 1))
                                                                  : walk.zero_point(m, tile)));
    };
  }
};

// Tokens mostly have their outliers in the same columns, so those are decoded once, into slots of the panel.
template <class Columns>
INLINE void add_columns(const Columns& columns, const Matrix& m, int tile, int tiles, const Outliers& o, int tokens,
                        float* sums, float* panel) {
  constexpr int kSlots = 128;
  static_assert(kSlots * kStripRows * sizeof(float) <= kPanelBytes);
  const uint8_t* strip = m.data + tile * m.tile_bytes;
  const auto add = [&](int r, F weights, float value)
                       INLINED { store(sums + r * kLanes, fma(weights, splat(value), load(sums + r * kLanes))); };
  if (tokens == 1) {
    for (int i = 0; i < o.counts[0]; ++i) {
      const Outlier each = o.ranks[i * o.stride];
      const auto column = columns.at(each);
      for (int r = 0; r < tiles; ++r) add(r, column(strip + r * m.tile_bytes), each.value);
    }
    return;
  }
  int32_t held[kSlots];
  __builtin_memset(held, -1, sizeof held);
  for (int t = 0; t < tokens; ++t, sums += kStripRows) {
    for (int i = 0; i < o.counts[t]; ++i) {
      const Outlier each = o.ranks[t + i * o.stride];
      float* slot = panel + (each.column & (kSlots - 1)) * kStripRows;
      if (int32_t& tag = held[each.column & (kSlots - 1)]; tag != each.column) {
        tag = each.column;
        const auto column = columns.at(each);
        for (int r = 0; r < tiles; ++r) store(slot + r * kLanes, column(strip + r * m.tile_bytes));
      }
      for (int r = 0; r < tiles; ++r) add(r, load(slot + r * kLanes), each.value);
    }
  }
}

void add_outliers(const Matrix& matrix, int tile, int tiles, const Outliers& outliers, int tokens, float* sums,
                  uint8_t* panel) {
  const auto add = [&](const auto& columns) INLINED {
    add_columns(columns, matrix, tile, tiles, Outliers{outliers}, tokens, sums, reinterpret_cast<float*>(panel));
  };
  if (!matrix.bits) return add(BfloatColumns{});
  with_format(matrix, [&]<class Format>() INLINED {
    const Matrix m = Format::pin(matrix);
    add(CodeColumns<typename Format::Codes>{m});
  });
}

}  // namespace
}  // namespace tokenloom
