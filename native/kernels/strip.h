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

// How far ahead of each stream a kernel that waits on memory prefetches.
constexpr size_t kStreamAhead = 1024;

// Fetches the weights of the next panel into L2, spread evenly over `calls` calls while the tokens pass over this one.
template <int R>
struct Lookahead {
  uintptr_t position;
  size_t tile_bytes, stride;

  INLINE Lookahead(const Matrix& m, const Tiles<R>& tiles, size_t from, size_t bytes, int calls)
      : position(reinterpret_cast<uintptr_t>(tiles.tile[0]) + tiles.ahead(m, from, 0)),
        tile_bytes(m.tile_bytes),
        stride(bytes / calls + 1) {}

  INLINE void advance() {
    size_t line = 0;
    do {
      UNROLL for (int r = 0; r < R; ++r)
          __builtin_prefetch(reinterpret_cast<const void*>(position + r * tile_bytes + line), 0, 2);
    } while (__builtin_expect((line += 64) < stride, 0));
    position += stride;
  }
};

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
