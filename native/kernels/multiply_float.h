// Any weights times float activations. Each output is one chain of fused multiply-adds over pairs of columns in
// order, the odd column of a pair first, which is what the AVX-512 bfloat16 instruction computes.
#pragma once

#include "decode_floats.h"
#include "float_operands.h"
#include "strip.h"

namespace tokenloom {
namespace {

constexpr int kFloatPanelSteps = 32 / kFloatTiles;  // 32 KiB
static_assert(kFloatPanelSteps * kLanes % kMaxBlock == 0);

// `weights(step, pair, odd, r)` gives a column of tile r, and `fetch(step, pair)` looks ahead.
template <int R, int T, class Weights, class Fetch>
INLINE void float_tile(Weights weights, Fetch fetch, int steps, const float* cells, float* out, bool fresh) {
  F sums[T][R];
  load_sums(sums, out, fresh);
  for (int step = 0; step < steps; ++step, cells += T * kLanes) {
    _Pragma("GCC unroll 2") for (int pair = 0; pair < kLanes / 2; ++pair) {
      fetch(step, pair);
      UNROLL for (int odd = 1; odd >= 0; --odd) {
        F column[R];
        UNROLL for (int r = 0; r < R; ++r) column[r] = weights(step, pair, odd, r);
        UNROLL for (int t = 0; t < T; ++t) {
          const F x = splat(cells[t * kLanes + 2 * pair + odd]);
          UNROLL for (int r = 0; r < R; ++r) sums[t][r] = fma(column[r], x, sums[t][r]);
        }
      }
    }
  }
  store_sums(out, sums);
}

// One band, straight from float weights.
template <Number N, int T>
void multiply_floats_direct(const Matrix& m, int tile, int tiles, const uint8_t* cells, float* sums) {
  constexpr int R = T == 1 ? kLoneTiles : kFloatTiles, kPairBytes = N == Number::f32 ? 128 : 64,
                kStepBytes = 8 * kPairBytes;
  for (int i = 0; i < tiles; i += R) {
    const Tiles<R> group(m, tile + i, tiles - i);
    const auto weights = [&](size_t step, int pair, int odd, int r) INLINED {
      F columns[2];
      load_pair<N>(group.tile[r] + step * kStepBytes, pair, columns[0], columns[1]);
      return columns[odd];
    };
    const auto fetch = [&](size_t step, int pair) INLINED {
      const size_t ahead = group.ahead(m, step * kStepBytes, kStreamAhead) + pair * kPairBytes;
      UNROLL for (int line = 0; line < R * kPairBytes / 64; ++line)
          prefetch(group.tile[line % R], ahead + line / R * 64);
    };
    float_tile<R, T>(weights, fetch, m.steps, reinterpret_cast<const float*>(cells), sums + i * kLanes, true);
  }
}

// One token, decoding as it goes.
void multiply_codes_direct(const Matrix& matrix, int tile, int tiles, const float* values, float* sums) {
  const Matrix m = matrix;  // a copy, so that the compiler knows no store changes it
  for (int i = 0; i < tiles; ++i) {
    const uint8_t* start = m.data + (tile + i) * m.tile_bytes;
    const float* x = values;
    F sum{};
    Walk walk(m);
    each_step(m, start, walk, m.steps, [&](auto weights) INLINED {
      UNROLL for (int line = 0; line < 2; ++line) prefetch(start, walk.codes + kStreamAhead + 64 * line);
      UNROLL for (int column = 0; column < kLanes; ++column) sum = fma(weights(column ^ 1), splat(x[column ^ 1]), sum);
      x += kLanes;
    });
    store(sums + i * kLanes, sum);
  }
}

// The same for 8-bit floats. They are quick to decode, so it takes several tiles' chains to keep the adders busy.
void multiply_e4m3_direct(const Matrix& matrix, int tile, int tiles, const float* values, float* out) {
  constexpr int R = kLoneTiles, kStepBytes = kLanes * kLanes;
  const Matrix m = matrix;
  for (int i = 0; i < tiles; i += R) {
    const Tiles<R> group(m, tile + i, tiles - i);
    const float* x = values;
    F sums[1][R] = {};
    for (Walk walk(m); walk.steps_left;) {
      int steps = walk.enter(m);
      float scales[R][kLanes];  // in memory, which leaves the registers to the sums
      for (int r = 0; r < R; ++r) store(scales[r], walk.scale(m, group.tile[r]) * kE4m3Unit);
      for (; steps; --steps, walk.codes += kStepBytes) {
        const size_t ahead = group.ahead(m, walk.codes, kStreamAhead);
        _Pragma("GCC unroll 1") for (size_t at = 0; at < kStepBytes; at += 64, x += 4) {
          UNROLL for (int r = 0; r < R; ++r) prefetch(group.tile[r], ahead + at);
          UNROLL for (int i = 0; i < 2 * R; ++i) {
            const int column = i / R * 2, r = i % R;
            F pair[2];
            load_e4m3(group.tile[r] + walk.codes + at + column * kLanes, pair);
            UNROLL for (int odd = 1; odd >= 0; --odd) sums[0][r] =
                pinned(fma(pair[odd] * load(scales[r]), splat(x[column + odd]), sums[0][r]));
          }
        }
      }
    }
    store_sums(out + i * kLanes, sums);
  }
}

template <int T>
__attribute__((noinline)) void float_panel_tile(const float* panel, Lookahead<kFloatTiles>& shared, int steps,
                                                const uint8_t* cells, float* sums, bool fresh) {
  constexpr int R = kFloatTiles;
  Lookahead<R> lookahead = shared;
  const auto weights = [&](size_t step, int pair, int odd, int r)
                           INLINED { return load(panel + ((step * kLanes + 2 * pair + odd) * R + r) * kLanes); };
  const auto fetch = [&](int, int pair) INLINED {
    if (pair == 0) lookahead.advance();
  };
  float_tile<R, T>(weights, fetch, steps, reinterpret_cast<const float*>(cells), sums, fresh);
  shared = lookahead;
}

void multiply_float_panels(const Matrix& m, int tile, int tiles, const Operands& o, int token, int tokens, float* sums,
                           float* panel) {
  constexpr int R = kFloatTiles;
  const auto unpack = [&](const Tiles<R>& group, Walk& walk, int steps) {
    const Walk start = walk;
    for (int r = 0; r < R; ++r) decode_floats(m, group.tile[r], walk = start, steps, panel + r * kLanes, R * kLanes);
  };
  const auto calls = [&](int steps) { return (tokens + kFloatBand - 1) / kFloatBand * steps; };
  const auto pass = [&](int i, int step, int steps, Lookahead<R> lookahead) {
    for (int t = 0; t < tokens; t += kFloatBand) {
      with_count<kFloatBand>(tokens - t, [&]<int T>() INLINED {
        const uint8_t* cells = o.data + (token + t) * o.token_bytes + size_t{64} * step * T;
        float_panel_tile<T>(panel, lookahead, steps, cells, sums + t * kStripRows + i * kLanes, step == 0);
      });
    }
  };
  each_panel<R>(m, tile, tiles, kFloatPanelSteps, unpack, calls, pass);
}

#if defined(TOKENLOOM_DOT_PAIRS)
template <int T>
__attribute__((noinline)) void pair_tile(const Matrix& m, const Tiles<kFloatTiles>& group, int first, int steps,
                                         bool cold, const uint8_t* cells, float* out) {
  constexpr int R = kFloatTiles;
  F sums[T][R];
  load_sums(sums, out, first == 0);
  const size_t begin = size_t{512} * first, end = begin + size_t{512} * steps;
  for (size_t at = begin; at < end; at += 512, cells += 32 * T) {
    const size_t ahead = group.ahead(m, at, kStreamAhead);
    _Pragma("GCC unroll 2") for (int pair = 0; pair < kLanes / 2; ++pair) {
      U columns[R];
      UNROLL for (int r = 0; r < R; ++r) {
        if (cold) prefetch(group.tile[r], ahead + 64 * pair);
        columns[r] = load_words(group.tile[r] + at + 64 * pair);
      }
      UNROLL for (int t = 0; t < T; ++t) {
        const U x = splat(read<uint32_t>(cells + 32 * t + 4 * pair));
        UNROLL for (int r = 0; r < R; ++r) sums[t][r] = dot_pairs(columns[r], x, sums[t][r]);
      }
    }
  }
  store_sums(out, sums);
}

// bfloat16 weights are stored in the instruction's own pairs, so a panel is just a range of them.
void multiply_pairs(const Matrix& m, int tile, int tiles, const Operands& o, int token, int tokens, float* sums) {
  static_assert(kFloatTiles == kStripTiles);
  const Tiles<kFloatTiles> group(m, tile, tiles);
  for (int step = 0; step < m.steps; step += 2 * kFloatPanelSteps) {
    for (int t = 0; t < tokens; t += kFloatBand) {
      with_count<kFloatBand>(tokens - t, [&]<int T>() INLINED {
        const uint8_t* cells = o.data + (token + t) * o.token_bytes + size_t{32} * step * T;
        pair_tile<T>(m, group, step, least(2 * kFloatPanelSteps, m.steps - step), t == 0, cells, sums + t * kStripRows);
      });
    }
  }
}

#endif

void multiply_float(const Matrix& m, int tile, int tiles, const Operands& o, int token, int tokens, float* sums,
                    uint8_t* panel) {
#if defined(TOKENLOOM_DOT_PAIRS)
  if (o.kind == Operand::bf16) return multiply_pairs(m, tile, tiles, o, token, tokens, sums);
#endif
  if (m.bits && o.tokens == 1 && !m.levels) {
    const float* const values = reinterpret_cast<const float*>(o.data);
    return (m.e4m3 ? multiply_e4m3_direct : multiply_codes_direct)(m, tile, tiles, values, sums);
  }
  if (m.bits || tokens > kFloatBand) {
    return multiply_float_panels(m, tile, tiles, o, token, tokens, sums, reinterpret_cast<float*>(panel));
  }
  with_number(m.number, [&]<Number N>() INLINED {
    with_count<kFloatBand>(tokens, [&]<int T>() INLINED {
      multiply_floats_direct<N, T>(m, tile, tiles, o.data + token * o.token_bytes, sums);
    });
  });
}

}  // namespace
}  // namespace tokenloom
