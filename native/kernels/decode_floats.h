// Reading any packed matrix as float32.
#pragma once

#include "codebooks.h"

namespace tokenloom {
namespace {

// Columns 2 * pair and 2 * pair + 1 of a step of float weights.
template <Number N>
INLINE void load_pair(const uint8_t* step, int pair, F& even, F& odd) {
  if constexpr (N == Number::bf16) {
    const U both = load_words(step + 64 * pair);
    even = as_float(both << 16);
    odd = as_float(both & 0xffff0000u);
  } else {
    constexpr int kColumnBytes = N == Number::f32 ? 64 : 32;
    even = load_number(step + 2 * pair * kColumnBytes, N);
    odd = load_number(step + (2 * pair + 1) * kColumnBytes, N);
  }
}

template <class Function>
INLINE void with_number(Number number, Function f) {
  switch (number) {
    case Number::f32:
      return f.template operator()<Number::f32>();
    case Number::f16:
      return f.template operator()<Number::f16>();
    default:
      return f.template operator()<Number::bf16>();
  }
}

// Calls `use(weights)` for each of the next `steps` steps of integer codes, where `weights(column)` decodes one.
template <class Use>
INLINE void each_step(const Matrix& m, const uint8_t* tile, Walk& walk, int steps, Use use) {
  while (steps) {
    const int block_steps = walk.enter(m);
    const F scale = walk.scale(m, tile);
    const U zero = m.offset == Offset::zero_point ? walk.zero_point(m, tile) : splat(static_cast<uint32_t>(m.centre));
    const F minimum = m.offset == Offset::minimum ? walk.offset(m, tile, scale) : F{};
    for (int step = 0; step < block_steps; ++step, walk.codes += m.step_bytes) {
      U quads[4];
      if (m.coding == Coding::plain) {
        with_codes(m, [&]<class C>()
                          INLINED { UNROLL for (int q = 0; q < 4; ++q) quads[q] = C::quad(m, tile + walk.codes, q); });
      } else {
        const int first = 4 * (walk.index * block_steps + step);
        for (int q = 0; q < 4; ++q) quads[q] = coded_quad(m, tile + walk.header + m.header_bytes, first + q);
      }
      use([&](int column) INLINED {
        return fma(scale, to_float((quads[column / 4] >> (column % 4 * 8) & 0xffu) - zero), minimum);
      });
    }
    steps -= block_steps;
  }
}

// As `decode_floats`, for codes that stand for floats.
void decode_float_codes(const Matrix& m, const uint8_t* tile, Walk& walk, int steps, float* out, int stride) {
  while (steps) {
    const int block_steps = walk.enter(m);
    const F scale = walk.scale(m, tile) * (m.e4m3 ? kE4m3Unit : 1);
    for (int step = 0; step < block_steps; ++step, walk.codes += m.step_bytes) {
      const uint8_t* const codes = tile + walk.codes;
      if (m.e4m3) {
        UNROLL for (int column = 0; column < kLanes; ++column, out += stride)
            store(out, load_e4m3(codes + column * kLanes) * scale);
        continue;
      }
      for (int q = 0; q < 4; ++q) {
        uint8_t quad[4 * kLanes];
        store(quad, move_field(load_words(codes + 64 * (q / 2)), 4, q % 2 * 4, 0));
        for (int column = 0; column < 4; ++column, out += stride)
          store(out, as_float(gather(reinterpret_cast<const uint32_t*>(m.levels), quad + column)) * scale);
      }
    }
    steps -= block_steps;
  }
}

// Decodes the next `steps` steps of any tile to float32, one vector per column, `stride` floats apart. They must end
// where a block does.
void decode_floats(const Matrix& m, const uint8_t* tile, Walk& walk, int steps, float* out, int stride) {
  if (!m.bits) {
    return with_number(m.number, [&]<Number N>() INLINED {
      for (; steps; --steps, walk.codes += m.step_bytes) {
        UNROLL for (int pair = 0; pair < kLanes / 2; ++pair, out += 2 * stride) {
          F even, odd;
          load_pair<N>(tile + walk.codes, pair, even, odd);
          store(out, even);
          store(out + stride, odd);
        }
      }
    });
  }
  if (m.e4m3 || m.levels) return decode_float_codes(m, tile, walk, steps, out, stride);
  each_step(m, tile, walk, steps, [&](auto weights) INLINED {
    UNROLL for (int column = 0; column < kLanes; ++column, out += stride) store(out, weights(column));
  });
}

void read_row(const Matrix& m, int row, float* out, bool add) {
  const uint8_t* tile = m.data + row / kLanes * m.tile_bytes;
  float decoded[kMaxBlock * kLanes];
  Walk walk(m);
  for (int column = 0; column < m.columns; column += kMaxBlock) {
    decode_floats(m, tile, walk, least(kMaxBlock / kLanes, m.steps - column / kLanes), decoded, kLanes);
    for (int i = 0; i < least(kMaxBlock, m.columns - column); ++i) {
      const float value = decoded[i * kLanes + row % kLanes] * m.factor;
      out[column + i] = add ? out[column + i] + value : value;
    }
  }
}

}  // namespace
}  // namespace tokenloom
