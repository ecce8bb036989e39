// Quantised weights times int8 activations. Each output is, block by block in column order:
//   sum = fma(float(integer dot product) * activation scale, weight scale, sum)
//   sum = fma(activation total, weight offset, sum)        if the format has offsets
#pragma once

#include "strip.h"

namespace tokenloom {
namespace {

constexpr int kDirectTokens = 2;   // up to this many are multiplied straight from the packed codes
constexpr int kIntPanelSteps = 32;  // more share a panel of unpacked codes that stays in L1
static_assert(kDirectTokens <= kIntBand && kIntPanelSteps * kIntTiles * 6 * 64 <= kPanelBytes);

// Unpacks as it goes.
template <class C, int R>
struct PackedReader {
  static constexpr int kBits = C::kBits;
  const Matrix& m;
  Tiles<R> tiles;
  Walk walk;

  INLINE int enter() {
    const int steps = walk.enter(m);
    if (walk.index == 0) fetch<1>(walk.header);
    return steps;
  }
  INLINE U quad(int r, int q) const { return C::quad_for_dot(m, tiles.tile[r] + walk.codes, q); }
  INLINE void next_step() {
    fetch<(C::kStepBytes + 63) / 64>(walk.codes);
    walk.codes += C::kStepBytes;
  }
  INLINE F scale(int r) const { return walk.scale(m, tiles.tile[r]); }
  INLINE F offset(int r, F scale) const { return walk.offset(m, tiles.tile[r], scale); }
  INLINE void leave() {}

  template <int Lines>
  INLINE void fetch(size_t position) const {
    const size_t ahead = tiles.ahead(m, position, kStreamAhead);
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int line = 0; line < Lines; ++line) prefetch(tiles.tile[r], ahead + 64 * line);
    }
  }
};

// Reads a panel: for each block, [step][R][4] code vectors, R scales, and R offsets if there are any.
template <int Bits, int R>
struct PanelReader {
  static constexpr int kBits = Bits;
  const uint8_t* at;
  int block_steps, steps_left;
  size_t trailer_bytes;
  Lookahead<R>& lookahead;

  INLINE int enter() {
    const int steps = least(block_steps, steps_left);
    steps_left -= steps;
    return steps;
  }
  INLINE U quad(int r, int q) const { return load_words(at + 64 * (4 * r + q)); }
  INLINE void next_step() { at += 64 * 4 * R; }
  INLINE F scale(int r) const { return as_float(load_words(at + 64 * r)); }
  INLINE F offset(int r, F) const { return as_float(load_words(at + 64 * (R + r))); }
  INLINE void leave() {
    at += trailer_bytes;
    lookahead.advance();
  }
};

template <int R, int T, class Reader>
INLINE void int_tile(Reader weights, int blocks, bool has_offsets, const uint8_t* cells, float* out, bool fresh) {
  F sums[T][R];
  load_sums(sums, out, fresh);
  for (; blocks; --blocks) {
    const Factors* factors = reinterpret_cast<const Factors*>(cells);
    cells += T * kCellBytes;
    U dots[T][R];
    UNROLL for (int r = 0; r < R; ++r) {
      factors = afresh(factors);
      UNROLL for (int t = 0; t < T; ++t) dots[t][r] = splat(factors[t].seed);
    }
    int steps = weights.enter();
    do {
      UNROLL for (int q = 0; q < 4; q += kDotQuads) {
        U quads[R][kDotQuads];
        UNROLL for (int i = 0; i < R * kDotQuads; ++i) quads[i % R][i / R] = weights.quad(i % R, q + i / R);
        UNROLL for (int t = 0; t < T; ++t) {
          UNROLL for (int r = 0; r < R; ++r) {
            dots[t][r] = dot<Reader::kBits>(dots[t][r], quads[r], cells + t * kCellBytes + 4 * q);
          }
        }
      }
      weights.next_step();
      cells += T * kCellBytes;
    } while (--steps);

    F scales[R];
    UNROLL for (int r = 0; r < R; ++r) scales[r] = weights.scale(r);
    UNROLL for (int t = 0; t < T; ++t) {
      UNROLL for (int r = 0; r < R; ++r) {
        const F scaled = fma(as_float(dots[t][r]), splat(factors[t].scale), splat(factors[t].unround));
        sums[t][r] = fma(scaled, scales[r], sums[t][r]);
      }
    }
    if (has_offsets) {
      UNROLL for (int r = 0; r < R; ++r) {
        const F offset = weights.offset(r, scales[r]);
        UNROLL for (int t = 0; t < T; ++t) sums[t][r] = fma(splat(factors[t].total), offset, sums[t][r]);
      }
    }
    weights.leave();
  }
  store_sums(out, sums);
}

template <class C, int T>
void multiply_direct(const Matrix& matrix, int tile, int tiles, const uint8_t* cells, float* sums) {
  constexpr int R = T == 1 ? kLoneTiles : kIntTiles;
  const Matrix m = matrix;  // a copy, so that the compiler knows no store changes it
  for (int i = 0; i < tiles; i += R) {
    int_tile<R, T>(PackedReader<C, R>{m, Tiles<R>(m, tile + i, tiles - i), Walk(m)}, (m.columns + m.block - 1) / m.block,
                   m.offset != Offset::centre, cells, sums + i * kLanes, true);
  }
}

template <class C, int R>
void unpack_panel(const Matrix& matrix, const Tiles<R>& tiles, Walk& position, int blocks, uint8_t* panel) {
  const Matrix m = matrix;
  Walk walk = position;
  for (; blocks; --blocks) {
    for (int steps = walk.enter(m); steps; --steps, walk.codes += C::kStepBytes) {
      UNROLL for (int r = 0; r < R; ++r) {
        U quads[4];
        UNROLL for (int q = 0; q < 4; ++q) quads[q] = C::quad_for_dot(m, tiles.tile[r] + walk.codes, q);
        UNROLL for (int q = 0; q < 4; ++q, panel += 64) store(panel, quads[q]);
      }
    }
    UNROLL for (int r = 0; r < R; ++r) {
      const F scale = walk.scale(m, tiles.tile[r]);
      store(panel + 64 * r, scale);
      if (m.offset != Offset::centre) store(panel + 64 * (R + r), walk.offset(m, tiles.tile[r], scale));
    }
    panel += 64 * R * (m.offset != Offset::centre ? 2 : 1);
  }
  position = walk;
}

template <int Bits, int T>
__attribute__((noinline)) void panel_tile(PanelReader<Bits, kIntTiles> reader, int blocks, bool has_offsets,
                                          const uint8_t* cells, float* sums, bool fresh) {
  int_tile<kIntTiles, T>(reader, blocks, has_offsets, cells, sums, fresh);
}

template <class C>
void multiply_panels(const Matrix& m, int tile, int tiles, const Operands& o, int token, int tokens, float* sums,
                     uint8_t* panel) {
  constexpr int R = kIntTiles, kBits = C::kBits <= 5 ? 5 : C::kBits;  // `dot` treats all narrow codes alike
  const int block_steps = m.block / kLanes;
  const bool has_offsets = m.offset != Offset::centre;
  for (int i = 0; i < tiles; i += R) {
    const Tiles<R> group(m, tile + i, tiles - i);
    Walk walk(m);
    for (int step = 0; step < m.steps; step += kIntPanelSteps) {
      const int steps = least(kIntPanelSteps, m.steps - step), blocks = (steps + block_steps - 1) / block_steps;
      unpack_panel<C>(m, group, walk, blocks, panel);
      Lookahead<R> lookahead(m, group, walk.codes, m.tile_bytes * least(kIntPanelSteps, m.steps) / m.steps);
      const PanelReader<kBits, R> reader{panel, block_steps, steps, size_t{64} * R * (has_offsets ? 2 : 1), lookahead};
      for (int t = 0; t < tokens; t += kIntBand) {
        with_count<kIntBand>(tokens - t, [&]<int T>() INLINED {
          const uint8_t* cells = o.data + (token + t) * o.token_bytes + (step + step / block_steps) * T * kCellBytes;
          panel_tile<kBits, T>(reader, blocks, has_offsets, cells, sums + t * kStripRows + i * kLanes, step == 0);
        });
      }
    }
  }
}

void multiply_int(const Matrix& m, int tile, int tiles, const Operands& o, int token, int tokens, float* sums,
                  uint8_t* panel) {
  with_codes(m, [&]<class C>() INLINED {
    if (tokens > kDirectTokens) return multiply_panels<C>(m, tile, tiles, o, token, tokens, sums, panel);
    with_count<kDirectTokens>(tokens, [&]<int T>() INLINED {
      multiply_direct<C, T>(m, tile, tiles, o.data + token * o.token_bytes, sums);
    });
  });
}

}  // namespace
}  // namespace tokenloom
