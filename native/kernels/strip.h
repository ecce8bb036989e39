// What the integer and float matrix kernels share: how they move through a strip of tiles.
#pragma once

#include "decode.h"

namespace tokenloom {
namespace {

// R consecutive tiles. Past the last one of the strip it repeats, and the surplus sums are never used.
template <int R>
struct Tiles {
  const uint8_t* tile[R];
  int count;

  INLINE Tiles(const Matrix& m, int first, int available) : count(least(R, available)) {
    UNROLL for (int r = 0; r < R; ++r) tile[r] = m.data + (first + least(r, count - 1)) * m.tile_bytes;
  }

  // Where to prefetch, relative to a tile, when reading at `position`. It runs on into the tiles that follow these.
  INLINE size_t ahead(const Matrix& m, size_t position, size_t distance) const {
    return position + distance + (position + distance < m.tile_bytes ? 0 : (count - 1) * m.tile_bytes);
  }
};

// Fetches the weights of the next panel into L2, spread evenly over `calls` calls while the tokens pass over this one.
template <int R>
struct Lookahead {
  uintptr_t position;
  size_t tile_bytes, stride, due = 0;

  INLINE void advance() {
    for (due += stride; due >= 64; due -= 64, position += 64) {
      UNROLL for (int r = 0; r < R; ++r)
          __builtin_prefetch(reinterpret_cast<const void*>(position + r * tile_bytes), 0, 2);
    }
  }
};

// Cuts a strip into panels of R tiles by `panel_steps` steps. All the tiles take their turn over the same columns, so
// that those activations are still in L2. `unpack(tiles, walk, steps)` fills the panel, and then
// `pass(first_tile, step, steps, lookahead)` multiplies it, advancing the lookahead `calls(steps)` times.
template <int R, class Unpack, class Calls, class Pass>
INLINE void each_panel(const Matrix& m, int tile, int tiles, int panel_steps, Unpack unpack, Calls calls, Pass pass) {
  const size_t panel_bytes = m.tile_bytes * least(panel_steps, m.steps) / m.steps;
  Walk walk(m);
  for (int step = 0; step < m.steps; step += panel_steps) {
    const int steps = least(panel_steps, m.steps - step);
    const Walk start = walk;
    for (int i = 0; i < tiles; i += R) {
      unpack(Tiles<R>(m, tile + i, tiles - i), walk = start, steps);
      const size_t next = i + R < tiles            ? (i + R) * m.tile_bytes + start.codes
                          : step + steps < m.steps ? walk.codes
                                                   : tiles * m.tile_bytes;
      const uintptr_t strip = reinterpret_cast<uintptr_t>(m.data) + tile * m.tile_bytes;
      pass(i, step, steps, Lookahead<R>{strip + next, m.tile_bytes, panel_bytes / calls(steps) + 1});
    }
  }
}

template <int R, int T>
INLINE void load_sums(F (&sums)[T][R], const float* from, bool fresh) {
  UNROLL for (int t = 0; t < T; ++t) {
    UNROLL for (int r = 0; r < R; ++r) sums[t][r] = fresh ? F{} : load(from + t * kStripRows + r * kLanes);
  }
}

template <int R, int T>
INLINE void store_sums(float* to, const F (&sums)[T][R]) {
  UNROLL for (int t = 0; t < T; ++t) {
    UNROLL for (int r = 0; r < R; ++r) store(to + t * kStripRows + r * kLanes, sums[t][r]);
  }
}

}  // namespace
}  // namespace tokenloom
