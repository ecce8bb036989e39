// Quantised weights times int8 activations. Without sub-scales, each output is, block by block in column order:
//   sum = fma(float(integer dot product) * activation scale, weight scale, sum)
//   sum = fma(activation total, weight offset, sum)        if the format has offsets
#pragma once

#include "formats.h"
#include "multiply_grouped.h"
#include "panels.h"
#include "strip.h"

namespace tokenloom {
namespace {

static_assert(kIntPanelSteps * kIntTiles * (PanelFor<8>::run_bytes(1) + 128) <= kPanelBytes);

// Adds one block of `steps` steps. `weights` is left at its scales.
template <class Run, int R, int T, class Reader>
INLINE void add_block(F (&sums)[T][R], Reader& weights, int steps, bool has_offsets, const uint8_t* cells) {
  const auto factors = [first = cells](int t)
                           INLINED { return reinterpret_cast<const Factors*>(first + t * Reader::kCell); };
  constexpr bool kSeedLast = narrow_quads(Reader::kBits) > 0;  // narrow sums need the registers first
  U dots[T][R];
  UNROLL for (int r = 0; r < R; ++r) {
    UNROLL for (int t = 0; t < T; ++t) dots[t][r] =
        kSeedLast ? U{} : splat(read<Factors>(cells + t * Reader::kCell).seed);
  }
  cells += T * Reader::kCell;
  do {
    weights.add_run(dots, cells);
    cells += Run::kSteps * T * Reader::kCell;
  } while (!Run::kSingle && (steps -= Run::kSteps));

  F scales[R];
  UNROLL for (int r = 0; r < R; ++r) scales[r] = weights.scale(r);
  UNROLL for (int t = 0; t < T; ++t) {
    UNROLL for (int r = 0; r < R; ++r) {
      const F seeded = as_float(kSeedLast ? dots[t][r] + factors(t)->seed : dots[t][r]);
      sums[t][r] = fma(fma(seeded, splat(factors(t)->scale), splat(factors(t)->unround)), scales[r], sums[t][r]);
    }
  }
  if (Run::kSingle || !has_offsets) return;
  UNROLL for (int r = 0; r < R; ++r) {
    const F offset = weights.offset(r, scales[r]);
    UNROLL for (int t = 0; t < T; ++t) sums[t][r] = fma(splat(factors(t)->total), offset, sums[t][r]);
  }
}

// Prefetches a strip's tiles a run at a time, and on into the next strip.
struct Streams {
  const uint8_t* strip;
  size_t tile_bytes, strip_bytes, run_bytes, position = kStreamAhead, tile = 0;

  INLINE Streams(const Matrix& m, const uint8_t* first, int tiles, size_t run)
      : strip(first), tile_bytes(m.tile_bytes), strip_bytes(tiles * tile_bytes), run_bytes(run) {}

  template <int Lines>
  INLINE void fetch(const uint8_t* from) const {
    UNROLL for (int line = 0; line < Lines; ++line) prefetch(from, position + 64 * line);
  }

  INLINE void advance() {
    if ((position += run_bytes) >= tile_bytes && position < strip_bytes) position += strip_bytes - tile_bytes;
  }

  // Where a block is several runs, the tiles still take turns after each.
  template <int Lines>
  INLINE void fetch_next() {
    fetch<Lines>(strip + tile);
    if ((tile += tile_bytes) < strip_bytes) return;
    tile = 0;
    advance();
  }
};

// Reads one block of one tile, unpacking as it goes.
template <class Format>
struct PackedReader {
  using C = typename Format::Codes;
  static constexpr int kBits = dot_class(C::kBits), kCell = kCellBytes, kSteps = Format::Run::kSteps;
  static constexpr int kRunLines = (kSteps * C::kStepBytes + 32 + 63) / 64;  // with its share of the headers
  const Matrix& m;
  const Walk& walk;
  const uint8_t* tile;
  size_t codes;
  Streams& streams;

  template <int T>
  INLINE void add_run(U (&dots)[T][1], const uint8_t* cells) {
    Format::Run::kSingle ? streams.fetch<kRunLines>(tile) : streams.fetch_next<kRunLines>();
    const auto quad = [&](int, int i) INLINED {
      return for_dot<C::kBits>(C::quad(m, tile + codes + i / 4 * C::kStepBytes, i % 4));
    };
    add_dots<kBits, kSteps>(dots, quad, cells);
    codes += kSteps * C::kStepBytes;
  }
  INLINE F scale(int) const { return walk.scale(m, tile); }
  INLINE F offset(int, F scale) const { return walk.offset(m, tile, scale); }
};

// One band, straight from the packed codes. The tiles take turns block by block, as a core reads memory faster from
// several streams than from one.
template <class Format, int T>
__attribute__((noinline)) void multiply_direct(const Matrix& matrix, int first, int tiles, const uint8_t* cells,
                                               float* out) {
  using Run = typename Format::Run;
  const Matrix m = Format::pin(matrix);
  const uint8_t* strip = m.data + first * m.tile_bytes;
  Streams streams(m, strip, tiles, m.tile_bytes / (m.steps / Run::kSteps));
  for (int i = 0; i < T * tiles; ++i) store(out + i % T * kStripRows + i / T * kLanes, F{});
  for (Walk walk(m); walk.steps_left;) {
    const int entered = walk.enter(m), steps = Run::kSingle ? Run::kSteps : entered;
    _Pragma("GCC unroll 1") for (int r = 0; r < tiles; ++r) {
      PackedReader<Format> weights{m, walk, strip + r * m.tile_bytes, walk.codes, streams};
      F sums[T][1];
      load_sums(sums, out + r * kLanes, false);
      add_block<Run>(sums, weights, steps, m.offset != Offset::centre, T == 1 ? cells : afresh(cells));
      store_sums(out + r * kLanes, sums);
    }
    walk.codes += steps * Format::Codes::kStepBytes;
    if (Run::kSingle) streams.advance();
    cells += (steps + 1) * T * kCellBytes;
  }
}

// Reads one block of two tiles.
template <class Format>
struct PairReader {
  using C = typename Format::Codes;
  using One = PackedReader<Format>;
  static constexpr int kBits = One::kBits, kCell = kCellBytes, kSteps = One::kSteps;
  const Matrix& m;
  Walk& walk;
  const Tiles<2>& tiles;
  Streams& streams;

  template <int T>
  INLINE void add_run(U (&dots)[T][2], const uint8_t* cells) {
    UNROLL for (int r = 0; r < 2; ++r) streams.fetch_next<One::kRunLines>();
    const auto quad = [&](int r, int i) INLINED {
      return for_dot<C::kBits>(C::quad(m, tiles.tile[r] + walk.codes + i / 4 * C::kStepBytes, i % 4));
    };
    add_dots<kBits, kSteps>(dots, quad, cells);
    walk.codes += kSteps * C::kStepBytes;
  }
  INLINE F scale(int r) const { return walk.scale(m, tiles.tile[r]); }
  INLINE F offset(int r, F scale) const { return walk.offset(m, tiles.tile[r], scale); }
};

// One wide band. Pairs of tiles take longer turns, since their sums are many to store.
template <class Format, int T>
__attribute__((noinline)) void multiply_pairs_direct(const Matrix& matrix, int first, int tiles, const uint8_t* band,
                                                     float* out) {
  using Run = typename Format::Run;
  constexpr int kTurnSteps = 16;
  const Matrix m = Format::pin(matrix);
  Streams streams(m, m.data + first * m.tile_bytes, tiles, m.tile_bytes / (m.steps / Run::kSteps));
  streams.position += kTurnSteps / 2 * Format::Codes::kStepBytes;
  for (Walk walk(m); walk.steps_left;) {
    const Walk start = walk;
    const uint8_t* const first_cell = band;
    for (int i = 0; i < tiles; i += 2) {
      const Tiles<2> pair(m, first + i, tiles - i);
      F sums[T][2];
      load_sums(sums, out + i * kLanes, start.steps_left == m.steps);
      band = first_cell;
      for (walk = start; walk.steps_left > most(0, start.steps_left - kTurnSteps);) {
        const int entered = walk.enter(m), steps = Run::kSingle ? Run::kSteps : entered;
        PairReader<Format> weights{m, walk, pair, streams};
        add_block<Run>(sums, weights, steps, m.offset != Offset::centre, band);
        band += (steps + 1) * T * kCellBytes;
      }
      store_sums(out + i * kLanes, sums);
    }
  }
}

template <class Panel, int Steps>
struct PanelReader {
  static constexpr int kBits = Panel::kBits, kCell = Panel::kCell;
  const uint8_t* at;
  Lookahead<kIntTiles> lookahead;

  template <int T>
  INLINE void add_run(U (&dots)[T][kIntTiles], const uint8_t* cells) {
    lookahead.advance();
    Panel::template add_run<Steps>(dots, at, cells);
    at += kIntTiles * Panel::run_bytes(Steps);
  }
  INLINE F scale(int r) const { return as_float(load_once(at + 64 * r)); }
  INLINE F offset(int r, F) const { return as_float(load_words(at + 64 * (kIntTiles + r))); }
};

// What the bands that pass over one panel share.
struct Pass {
  const uint8_t* panel;
  int steps, block_steps;
  bool has_offsets, fresh;
  Lookahead<kIntTiles> lookahead;
};

template <class Panel, class Run, int T>
__attribute__((noinline)) void multiply_panel(Pass& pass, const uint8_t* cells, float* out) {
  PanelReader<Panel, Run::kSteps> weights{pass.panel, pass.lookahead};
  const int block_steps = pass.block_steps;
  const bool has_offsets = !Run::kSingle && pass.has_offsets;
  F sums[T][kIntTiles];
  load_sums(sums, out, pass.fresh);
  for (int left = pass.steps; left;) {
    const int steps = Run::kSingle ? Run::kSteps : least(block_steps, left);
    add_block<Run>(sums, weights, steps, has_offsets, cells);
    weights.at += 64 * kIntTiles * (has_offsets ? 2 : 1);
    cells += (steps + 1) * T * Panel::kCell;
    left -= steps;
  }
  store_sums(out, sums);
  pass.lookahead = weights.lookahead;
}

// Many bands: a panel is unpacked once, and they all pass over it.
template <class Format, class Panel = PanelFor<dot_class(Format::Codes::kBits)>>
__attribute__((noinline)) void multiply_panels(const Matrix& m, int tile, int tiles, const Operands& o, int token,
                                               int tokens, float* sums, uint8_t* panel) {
  using Run = typename Format::Run;
  static_assert(Panel::kCell == kCellBytes || Format::Codes::kBits == 8);
  const int block_steps = m.block / kLanes, band = int_band(o), bands = (tokens + band - 1) / band;
  const auto unpack = [&](const Tiles<kIntTiles>& group, Walk& walk, int steps) {
    unpack_panel<Format, Panel>(m, group, walk, steps, panel);
  };
  const auto calls = [&](int steps) { return bands * steps / Run::kSteps; };
  const auto pass = [&](int i, int step, int steps, Lookahead<kIntTiles> lookahead) {
    Pass shared{panel, steps, block_steps, m.offset != Offset::centre, step == 0, lookahead};
    for (int t = 0; t < tokens; t += band) {
      with_count<widest_band(Panel::kBits)>(least(band, tokens - t), [&]<int T>() INLINED {
        const uint8_t* cells = o.data + (token + t) * o.token_bytes + (step + step / block_steps) * T * Panel::kCell;
        multiply_panel<Panel, Run, T>(shared, cells, sums + t * kStripRows + i * kLanes);
      });
    }
  };
  each_panel<kIntTiles>(m, tile, tiles, kIntPanelSteps, unpack, calls, pass);
}

template <class Format>
INLINE void multiply_blocks(const Matrix& m, int tile, int tiles, const Operands& o, int token, int tokens, float* sums,
                            uint8_t* panel) {
#if defined(TOKENLOOM_SHORT_OPERANDS)
  if constexpr (Format::Codes::kBits == 8) {
    if (o.small_pairs && !is_direct(o))
      return multiply_panels<Format, SmallPairPanel>(m, tile, tiles, o, token, tokens, sums, panel);
  }
#endif
  if (!is_direct(o)) return multiply_panels<Format>(m, tile, tiles, o, token, tokens, sums, panel);
  each_direct_band(o, sums, [&]<int T>(const uint8_t* cells, float* out) INLINED {
    if constexpr (direct_tiles(T) == 1) {
      multiply_direct<Format, T>(m, tile, tiles, cells, out);
    } else {
      multiply_pairs_direct<Format, T>(m, tile, tiles, cells, out);
    }
  });
}

void multiply_int(const Matrix& m, int tile, int tiles, const Operands& o, int token, int tokens, float* sums,
                  uint8_t* panel) {
  if (m.has_sub_scales) {
    with_grouping(
        m, [&]<class Format>() INLINED { multiply_groups<Format>(m, tile, tiles, o, token, tokens, sums, panel); });
  } else {
    with_format(
        m, [&]<class Format>() INLINED { multiply_blocks<Format>(m, tile, tiles, o, token, tokens, sums, panel); });
  }
}

void prepare_int(const float* row, const Operands& o, int token) {
  lay_out(o, token, [&](uint32_t centre, uint8_t* cell, int stride, auto store_step) INLINED {
    o.sub_block ? quantise_groups(row, o, centre, cell, stride, store_step)
                : quantise(row, o, centre, cell, stride, store_step);
  });
}

}  // namespace
}  // namespace tokenloom
