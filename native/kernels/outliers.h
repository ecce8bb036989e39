// Activations that are too large to round with their neighbours. ops/outliers.cpp chooses them, and each then adds
//   sum = fma(weight, activation, sum)
// in float32, after the product of the rest.
#pragma once

#include "decode_floats.h"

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

// Bit i is set if value i of the chunk is beyond ±limit.
INLINE uint64_t beyond(const float* chunk, float limit) {
  static constexpr uint32_t kBits[kLanes] = {1 << 0, 1 << 1, 1 << 2,  1 << 3,  1 << 4,  1 << 5,  1 << 6,  1 << 7,
                                             1 << 8, 1 << 9, 1 << 10, 1 << 11, 1 << 12, 1 << 13, 1 << 14, 1 << 15};
  const auto bits = [&](int i) INLINED {
    return bits_of(select(abs(load(chunk + i * kLanes)) > limit, as_float(load_words(kBits)), F{}));
  };
  return sum_of(bits(0) | bits(1) << 16) | uint64_t{sum_of(bits(2) | bits(3) << 16)} << 32;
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
    U peaks{};
    UNROLL for (int i = 0; i < kOutlierChunk; i += kLanes) peaks = max(peaks, bits_of(abs(load(values + i))));
    F sums[2] = {};
    const auto keep = [&](int i, F x) INLINED {
      store(rest + first + i, x);
      sums[i / kLanes % 2] = fma(x, x, sums[i / kLanes % 2]);
    };
    values = afresh(values);
    if (max_of(peaks) > read<uint32_t>(&limit)) {
      for (uint64_t places = beyond(values, limit); places; places &= places - 1) {
        const int place = __builtin_ctzll(places);
        found[n++] = {first + place, 0, values[place]};
      }
      UNROLL for (int i = 0; i < kOutlierChunk; i += kLanes) {
        keep(i, select(abs(load(values + i)) > limit, F{}, load(values + i)));
      }
    } else {
      UNROLL for (int i = 0; i < kOutlierChunk; i += kLanes) keep(i, load(values + i));
    }
    squares = squares + (sums[0] + sums[1]);
  });
  *energy = sum_of(squares);
  return n;
}

// Each of these calls `use(r, weights)` with an outlier's column of each tile of a strip.
struct BfloatColumn {
  template <class Use>
  static INLINE void each(const Matrix& m, const uint8_t* tile, int tiles, Outlier o, Use use) {
    for (int r = 0; r < tiles; ++r, tile += m.tile_bytes) {
      F even, odd;
      load_pair<Number::bf16>(tile + size_t{64} * (o.column / 2), 0, even, odd);
      use(r, o.column % 2 ? odd : even);
    }
  }
};

// `Plain` codes are centred, and have a float16 scale and no other.
template <class C, bool Plain>
struct CodeColumn {
  template <class Use>
  static INLINE void each(const Matrix& m, const uint8_t* tile, int tiles, Outlier o, Use use) {
    const size_t group = o.group, column = o.column, tile_bytes = m.tile_bytes;
    Walk walk(m);
    walk.header = group * (m.header_bytes + static_cast<size_t>(m.group) / kLanes * C::kStepBytes);
    walk.codes = (group + 1) * m.header_bytes + column / kLanes * C::kStepBytes;
    walk.index = (o.column - o.group * m.group) >> __builtin_ctz(m.block);
    const U shift = splat(static_cast<uint32_t>(column % 4 * 8)), centre = splat(uint32_t{1} << (C::kBits - 1));
    _Pragma("GCC unroll 1") for (int r = 0; r < tiles; ++r, tile += tile_bytes) {
      U codes;
      if constexpr (C::kStepBytes == kLanes * kLanes) {  // whole bytes need no branch, which would be mispredicted
        codes = C::quad(m, tile + walk.codes + column / 4 % 4 * sizeof(U), 0);
      } else {
        with_count<4>(column / 4 % 4 + 1,
                      [&]<int Quads>() INLINED { codes = C::quad(m, tile + walk.codes, Quads - 1); });
      }
      codes = codes >> shift & 0xffu;
      const F scale = Plain ? load_halves(tile + walk.header) : walk.scale(m, tile);
      if (!Plain && m.offset == Offset::minimum) {
        use(r, fma(scale, to_float(codes), walk.offset(m, tile, scale)));
      } else {
        use(r, scale * to_float(codes - (Plain || m.offset == Offset::centre ? centre : walk.zero_point(m, tile))));
      }
    }
  }
};

struct CodedColumn {
  template <class Use>
  static INLINE void each(const Matrix& m, const uint8_t* tile, int tiles, Outlier o, Use use) {
    const int column = o.column % kGroupColumns;
    Walk walk(m);
    walk.header = o.group * (m.header_bytes + size_t{kGroupColumns} / kLanes * m.step_bytes);
    walk.index = column >> __builtin_ctz(m.block);
    for (int r = 0; r < tiles; ++r, tile += m.tile_bytes) {
      const U codes = coded_quad(m, tile + walk.header + m.header_bytes, column / 4) >> column % 4 * 8 & 0xffu;
      use(r, walk.scale(m, tile) * to_float(codes - static_cast<uint32_t>(m.centre)));
    }
  }
};

INLINE void add_times(float* sums, F weights, float value) { store(sums, fma(weights, splat(value), load(sums))); }

// One token is bound by memory, which meanwhile goes on with the next strip.
template <class Column>
__attribute__((noinline)) void add_to_one(const Matrix& m, const uint8_t* strip, int tiles, const Outliers& o,
                                          float* __restrict sums) {
  UNROLL for (int i = 0; i < 4 * kStripTiles; ++i) {
    prefetch(strip, (tiles + i % kStripTiles) * m.tile_bytes + kStreamAhead + i / kStripTiles * 64);
  }
  for (int i = 0; i < o.counts[0]; ++i) {
    const Outlier each = o.ranks[i * o.stride];
    Column::each(m, strip, tiles, each,
                 [&](int r, F weights) INLINED { add_times(sums + r * kLanes, weights, each.value); });
  }
}

// Tokens mostly have their outliers in the same columns, so those are decoded once, into slots of the panel.
template <class Column>
__attribute__((noinline)) void add_to_many(const Matrix& m, const uint8_t* strip, int tiles, const Outliers& o,
                                           int tokens, float* __restrict sums, float* __restrict panel) {
  constexpr unsigned kSlots = 256;
  static_assert(kSlots * kStripRows * sizeof(float) <= kPanelBytes);
  int32_t held[kSlots];
  __builtin_memset(held, -1, sizeof held);
  for (int t = 0; t < tokens; ++t, sums += kStripRows) {
    if (!o.counts[t]) continue;
    F own[kStripTiles];
    UNROLL for (int r = 0; r < kStripTiles; ++r) own[r] = load(sums + (r < tiles ? r : 0) * kLanes);
    for (int i = 0; i < o.counts[t]; ++i) {
      const Outlier each = o.ranks[i * o.stride + t];
      float* slot = panel + each.column % kSlots * kStripRows;
      if (int32_t& column = held[each.column % kSlots]; column != each.column) {
        column = each.column;
        Column::each(m, strip, tiles, each, [&](int r, F weights) INLINED { store(slot + r * kLanes, weights); });
      }
      UNROLL for (int r = 0; r < kStripTiles; ++r) {
        own[r] = fma(load(slot + (r < tiles ? r : 0) * kLanes), splat(each.value), own[r]);
      }
    }
    UNROLL for (int r = 0; r < kStripTiles; ++r) {
      if (r < tiles) store(sums + r * kLanes, own[r]);
    }
  }
}

void add_outliers(const Matrix& m, int tile, int tiles, const Outliers& o, int tokens, float* sums, uint8_t* panel) {
  const uint8_t* strip = m.data + tile * m.tile_bytes;
  const auto add = [&]<class Column>(Column) INLINED {
    if (tokens == 1) return add_to_one<Column>(m, strip, tiles, o, sums);
    add_to_many<Column>(m, strip, tiles, o, tokens, sums, reinterpret_cast<float*>(panel));
  };
  if (!m.bits) return add(BfloatColumn{});
  if (m.coding != Coding::plain) return add(CodedColumn{});
  const bool plain = m.offset == Offset::centre && m.number == Number::f16 && !m.has_sub_scales;
  with_codes(m, [&]<class C>() INLINED { plain ? add(CodeColumn<C, true>{}) : add(CodeColumn<C, false>{}); });
}

}  // namespace
}  // namespace tokenloom
