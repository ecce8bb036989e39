// Weights with sub-scales times int8 activations. Each output is, group by group in column order:
//   part = fma(float(sub-scales times integer dot products), activation scale, part)      for each block, from 0
//   sum = fma(part, weight scale, sum)
//   sum = fma(float(sub-minimums times activation totals) * their scale, minimum, sum)    if the format has minimums
// The integers stay within 2^24, so integer and float instructions give them alike.
#pragma once

#include "codebooks.h"
#include "grouped_operands.h"
#include "panels.h"

namespace tokenloom {
namespace {

// The quads of plain codes, read as CodedQuads reads the others'.
template <class C>
struct PlainQuads {
  struct Room {};
  const uint8_t* steps;

  INLINE PlainQuads(const uint8_t* first, Room&) : steps(first) {}
  INLINE const uint8_t* step(size_t block, int index) const { return steps + (2 * block + index) * C::kStepBytes; }
  INLINE U quad(const Matrix& m, size_t block, int q) const { return C::quad(m, step(block, q / 4), q % 4); }
};

template <int Index, bool Coded = kGroupings[Index].coding != Coding::plain>
struct QuadsOf {
  using Type = PlainQuads<Codes<kGroupings[Index].bits, kGroupings[Index].value_bits>>;
};
template <int Index>
struct QuadsOf<Index, true> {
  using Type = CodedQuads<Index>;
};

template <int Index>
struct Grouped {
  static constexpr int kIndex = Index;
  static constexpr Grouping kIs = kGroupings[Index];
  using Quads = typename QuadsOf<Index>::Type;
  using Smalls = Codes<kIs.small_bits>;
  static constexpr bool kMinimums = kIs.offset == Offset::minimum, kCoded = kIs.coding != Coding::plain;
  static constexpr bool kSlow = kCoded;  // to unpack
  static constexpr int kSubBlocks = kGroupColumns / kIs.sub_block, kPairs = kMinimums ? kSubBlocks / 2 : 0;
  static constexpr int kBias = kMinimums || kCoded ? 0 : 1 << (kIs.small_bits - 1);
  static constexpr int kSmallsAt = kMinimums ? 64 : 32;
  static constexpr int kHeaderBytes = kSmallsAt + ((kSubBlocks + 2 * kPairs) * 2 * kIs.small_bits + 63) / 64 * 64;
  static constexpr int kBytes = kHeaderBytes + 64 * (kCoded ? kIs.planes : 8 * kIs.bits);
  static constexpr bool kHalves = scales_halves(kIs.value_bits);
  // In a panel:
  static constexpr bool kPaired = pairs_sub_blocks(kIs.value_bits, kIs.sub_block),
                        kFolded = folds_sub_scales(kIs.value_bits);
  static constexpr int kDotBits = kHalves ? 4 : dot_class(kIs.value_bits);
  static_assert(!kHalves || !kMinimums || kIs.value_bits <= 5, "16-bit sums would overflow");

  // A block is multiplied in one run or two, each with a vector of sub-scales. Uncentred sums need a bit more.
  static constexpr int runs(bool in_panel) {
    return (in_panel && (kPaired || kFolded)) || is_one_run(kIs.value_bits + kMinimums, kIs.sub_block) ? 1 : 2;
  }
};

template <int Index = 0, class Function>
INLINE void with_grouping(const Matrix& m, Function f) {
  if constexpr (Index + 1 < static_cast<int>(sizeof kGroupings / sizeof *kGroupings)) {
    if (m.grouping != Index) return with_grouping<Index + 1>(m, f);
  }
  f.template operator()<Grouped<Index>>();
}

// Reads one group of one tile, unpacking as it goes.
template <class Format, bool ForPanel = false>
struct PackedGroup {
  using Panel = PlainPanel<Format::kDotBits>;
  using Room = typename Format::Quads::Room;
  static constexpr int kRuns = Format::runs(ForPanel), kSteps = 2 / kRuns, kPairs = Format::kPairs;
  static constexpr bool kHalves = Format::kHalves, kPaired = ForPanel && Format::kPaired,
                        kFolded = ForPanel && Format::kFolded;
  // Whether a lone token's odd quads stay in place, and whether its blocks are short enough to unroll.
  static constexpr bool kInPlace = Format::kIs.value_bits == 2, kUnrolled = !Format::kCoded;
  const Matrix& m;
  const uint8_t* header;
  const typename Format::Quads quads;
  U sub_scales[Format::kSubBlocks / 4];

  INLINE PackedGroup(const Matrix& matrix, const uint8_t* group, Room& room)
      : m(matrix), header(group), quads(group + Format::kHeaderBytes, room) {
    UNROLL for (int q = 0; q < Format::kSubBlocks / 4; ++q) sub_scales[q] =
        Format::kCoded ? smalls(q) << 1 | kEachByte : smalls(q);
  }

  INLINE U smalls(int q) const {
    return Format::Smalls::quad(m, header + Format::kSmallsAt + q / 4 * Format::Smalls::kStepBytes, q % 4);
  }

  INLINE U small_at(size_t index) const {
    return (sub_scales[index / 4] >> static_cast<int>(index % 4 * 8) & 0xffu) - Format::kBias;
  }

  // Every product ends within its byte, so two can be made by one multiplication.
  static INLINE U fold(U codes, U sub_scale) {
    UNROLL for (int p = 0; p < kParts; ++p) {
      const Wrapping factors = (Wrapping)((sub_scale.part[p] & 0xffff) | sub_scale.part[p] << 16);
      Wrapping products = (Wrapping)codes.part[p] * factors;
      if (!Format::kMinimums) products += (kFoldedCentre - (factors << (Format::kIs.value_bits - 1))) * 0x101;
      codes.part[p] = (Words)products;
    }
    return codes;
  }

  INLINE U quad(int, size_t block, int run, int i) const {
    if (kFolded) return fold(quads.quad(m, block, i), small_at(2 * block + i / 4));
    if (!kPaired) return quads.quad(m, block, 4 * run + i);
    const U first = quads.quad(m, block, i / 2), second = quads.quad(m, block, 4 + i / 2);
    return i % 2 ? first >> 16 | (second & 0xffff0000u) : (first & 0xffffu) | second << 16;
  }

  template <int T>
  INLINE void add_run(U (&dots)[T][1], size_t block, int run, const uint8_t* cells) const {
    add_dots<Panel::kBits, kSteps>(
        dots, [&](int, int i) INLINED { return for_dot<Format::kIs.value_bits>(quad(0, block, run, i)); }, cells);
  }

  // In each half of a lane, or else as a float.
  INLINE U sub_scale(int, size_t block, int run) const {
    const size_t index = Format::kSubBlocks == kGroupBlocks ? block : 2 * block + run;
    if constexpr (Format::kHalves) {
      return spread_bytes<Format::kBias>(sub_scales[index / 4], index % 4, kPaired);
    } else {
      return bits_of(to_float(small_at(index)));
    }
  }
  INLINE U sub_minimums(int, int pair) const {
    const int q = Format::kSubBlocks / 4 + pair / 2, shift = pair % 2 * 8;
    if (Format::kIs.small_bits == 6) return smalls(q) >> shift & 0x003f003fu;
    return load_once(header + Format::kSmallsAt + 64 * (q / 2)) >> (shift + q % 2 * 4) & 0x000f000fu;
  }
  INLINE F scale(int) const { return load_halves(header); }
  INLINE F minimum(int) const { return load_halves(header + 32); }
};

// The same for two tiles, which then share the loads of their activations.
template <class Format>
struct PackedPair {
  using One = PackedGroup<Format>;
  using Panel = typename One::Panel;
  static constexpr int kRuns = One::kRuns, kSteps = One::kSteps, kPairs = One::kPairs;
  static constexpr bool kHalves = One::kHalves, kFolded = false, kInPlace = false, kUnrolled = false;
  const One tiles[2];

  INLINE U quad(int r, size_t block, int run, int i) const { return tiles[r].quad(0, block, run, i); }
  template <int T>
  INLINE void add_run(U (&dots)[T][2], size_t block, int run, const uint8_t* cells) const {
    add_dots<Panel::kBits, kSteps>(
        dots, [&](int r, int i) INLINED { return for_dot<Format::kIs.value_bits>(quad(r, block, run, i)); }, cells);
  }
  INLINE U sub_scale(int r, size_t block, int run) const { return tiles[r].sub_scale(0, block, run); }
  INLINE U sub_minimums(int r, int pair) const { return tiles[r].sub_minimums(0, pair); }
  INLINE F scale(int r) const { return tiles[r].scale(0); }
  INLINE F minimum(int r) const { return tiles[r].minimum(0); }
};

// One group of R tiles in a panel. For each run: each tile's codes, then each tile's sub-scales. After all the runs,
// for each tile: its scales, its minimums and its pairs of sub-minimums. Formats that unpack alike share their kernels.
template <class PanelType, int Runs, int Pairs, bool Halves, bool Folded>
struct UnpackedGroup {
  using Panel = PanelType;
  static constexpr bool kHalves = Halves, kFolded = Folded, kInPlace = false, kUnrolled = false;
  static constexpr int R = kIntTiles, kRuns = Runs, kSteps = 2 / kRuns, kPairs = Pairs;
  static constexpr int kCodeBytes = Panel::run_bytes(kSteps), kRunBytes = R * (kCodeBytes + (Folded ? 0 : 64));
  static constexpr int kTailAt = kGroupBlocks * kRuns * kRunBytes, kTailBytes = 64 * (2 + kPairs);
  static constexpr int kBytes = kTailAt + R * kTailBytes;
  static_assert(kIntPanelSteps / kGroupSteps * kBytes <= kPanelBytes);
  const uint8_t* panel;

  template <class Format>
  static __attribute__((noinline)) void unpack(const Matrix& m, const Tiles<R>& tiles, Walk& walk, int steps,
                                               uint8_t* panel) {
    for (; steps; steps -= kGroupSteps, walk.codes += Format::kBytes, panel += kBytes) {
      for (int r = 0; r < R; ++r) {
        typename Format::Quads::Room room;
        const PackedGroup<Format, true> from(m, tiles.tile[r] + walk.codes, room);
        uint8_t* to = panel;
        _Pragma("GCC unroll 1") for (size_t block = 0; block < kGroupBlocks; ++block) {
          UNROLL for (int run = 0; run < kRuns; ++run, to += kRunBytes) {
            Panel::template store_run<kSteps>(to + r * kCodeBytes,
                                              [&](int i) INLINED { return from.quad(0, block, run, i); });
            if (!Folded) store(to + R * kCodeBytes + 64 * r, from.sub_scale(0, block, run));
          }
        }
        to += r * kTailBytes;
        store(to, from.scale(0));
        if (Format::kMinimums) store(to + 64, from.minimum(0));
        UNROLL for (int pair = 0; pair < Format::kPairs; ++pair)
            store(to + 64 * (2 + pair), from.sub_minimums(0, pair));
      }
    }
  }

  INLINE const uint8_t* at(size_t block, int run) const { return panel + (block * kRuns + run) * kRunBytes; }
  INLINE U quad(int r, size_t block, int run, int i) const {
    return load_words(at(block, run) + r * kCodeBytes + 64 * i);
  }
  template <int T>
  INLINE void add_run(U (&dots)[T][R], size_t block, int run, const uint8_t* cells) const {
    Panel::template add_run<kSteps>(dots, at(block, run), cells);
  }
  INLINE U sub_scale(int r, size_t block, int run) const { return load_once(at(block, run) + R * kCodeBytes + 64 * r); }
  INLINE U tail(int r, int i) const { return load_once(panel + kTailAt + r * kTailBytes + 64 * i); }
  INLINE F scale(int r) const { return as_float(tail(r, 0)); }
  INLINE F minimum(int r) const { return as_float(tail(r, 1)); }
  INLINE U sub_minimums(int r, int pair) const { return tail(r, 2 + pair); }
};

template <class Format, class Panel>
using Unpacked = UnpackedGroup<Panel, Format::runs(true), Format::kPairs, Format::kHalves, Format::kFolded>;

INLINE const GroupFactors& group_factors(const uint8_t* cell) { return *reinterpret_cast<const GroupFactors*>(cell); }

// One token's 16-bit sums over a step of 2-bit codes. Odd quads stay where they lie, and their sum is shifted instead.
INLINE U dot_in_place(const uint8_t* step, const uint8_t* cell) {
  const U plane = load_once(step), planes[2] = {plane, plane >> 4};
  U sums[2] = {};
  UNROLL for (int q = 0; q < 4; ++q) {
    const U codes[dot_quads(4)] = {planes[q / 2] & (3 * kEachByte << q % 2 * 2)};
    sums[q % 2] = dot<4>(sums[q % 2], codes, cell + 4 * q);
  }
  UNROLL for (int p = 0; p < kParts; ++p) sums[0].part[p] =
      (Words)((Shorts)sums[0].part[p] + ((Shorts)sums[1].part[p] >> 2));
  return sums[0];
}

// Adds a block to `parts`, where 16-bit sums take the sub-scales as they are widened. A centred sum may wrap on its
// way.
template <int T, int R, class Reader>
INLINE void add_block_by_halves(F (&parts)[T][R], const Reader& weights, size_t block, const uint8_t* cells) {
  constexpr int kQuads = 4 * Reader::kSteps;
  const auto factors = [&](int t) INLINED { return &group_factors(cells + t * kCellBytes); };
  U scaled[T][R];
  UNROLL for (int run = 0; run < Reader::kRuns; ++run) {
    U narrow[T][R];
    constexpr bool kInPlace = T == 1 && Reader::kInPlace;
    if constexpr (kInPlace) narrow[0][0] = dot_in_place(weights.quads.step(block, run), cells + (1 + run) * kCellBytes);
    UNROLL for (int i = 0; i < (kInPlace ? 0 : kQuads); ++i) {
      U quads[R][dot_quads(4)];
      UNROLL for (int r = 0; r < R; ++r) quads[r][0] = weights.quad(r, block, run, i);
      UNROLL for (int t = 0; t < T; ++t) {
        UNROLL for (int r = 0; r < R; ++r) {
          if (!i) narrow[t][r] = Reader::kPairs ? U{} : splat(factors(t)->seeds[run]);
          narrow[t][r] = dot<4>(narrow[t][r], quads[r], cells + ((1 + run + i / 4) * T + t) * kCellBytes + i % 4 * 4);
        }
      }
    }
    UNROLL for (int r = 0; r < R; ++r) {
      const U sub_scales = weights.sub_scale(r, block, run);
      UNROLL for (int t = 0; t < T; ++t) {
        const U wide = widen_by(narrow[t][r], sub_scales);
        scaled[t][r] = run ? scaled[t][r] + wide : wide;
      }
    }
  }
  F floats[T][R];
  UNROLL for (int i = 0; i < T * R; ++i) floats[i / R][i % R] = pinned(to_float(scaled[i / R][i % R]));
  UNROLL for (int t = 0; t < T; ++t) {
    UNROLL for (int r = 0; r < R; ++r) parts[t][r] = fma(floats[t][r], splat(factors(t)->scale), parts[t][r]);
  }
}

// A sum that started from kRounderBits, times its sub-scale.
INLINE F times_sub_scale(U seeded, F sub_scale) { return fma(as_float(seeded), sub_scale, sub_scale * -kRounder); }

// Adds a block to `parts`, with whole sums and float sub-scales.
template <int T, int R, class Reader>
INLINE void add_block_by_floats(F (&parts)[T][R], const Reader& weights, size_t block, const uint8_t* cells) {
  constexpr int kCell = Reader::Panel::kCell;
  F scaled[T][R];
  UNROLL for (int run = 0; run < Reader::kRuns; ++run) {
    U dots[T][R];
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int t = 0; t < T; ++t) dots[t][r] =
          splat(Reader::kPairs ? kRounderBits : group_factors(cells + t * kCell).seeds[run]);
    }
    weights.add_run(dots, block, run, cells + (1 + run) * T * kCell);
    UNROLL for (int r = 0; r < R; ++r) {
      const F sub_scale = Reader::kFolded ? F{} : as_float(weights.sub_scale(r, block, run));
      UNROLL for (int t = 0; t < T; ++t) {
        const F dot = as_float(dots[t][r]) - kRounder;
        scaled[t][r] = Reader::kFolded ? dot
                       : run           ? fma(dot, sub_scale, scaled[t][r])
                                       : times_sub_scale(dots[t][r], sub_scale);
        if (run == Reader::kRuns - 1)
          parts[t][r] = fma(scaled[t][r], splat(group_factors(cells + t * kCell).scale), parts[t][r]);
      }
    }
  }
}

// Adds a group's parts and minimums to T tokens' sums of tile `r`. A token's cells for the blocks are `stride` apart.
template <int T, class Reader, class Part>
INLINE void finish_group(const Reader& weights, int r, Part part, const uint8_t* cells, int cell_bytes, int stride,
                         float* out) {
  U lows[T] = {};
  UNROLL for (int pair = 0; pair < Reader::kPairs; ++pair) {
    const U sub_minimums = weights.sub_minimums(r, pair);
    UNROLL for (int t = 0; t < T; ++t) lows[t] =
        dot_shorts(lows[t], sub_minimums, group_factors(cells + pair * stride + t * cell_bytes).totals);
  }
  const F scale = weights.scale(r), minimum = Reader::kPairs ? weights.minimum(r) : F{};
  UNROLL for (int t = 0; t < T; ++t, out += kStripRows) {
    F sum = fma(part(t), scale, load(out + r * kLanes));
    if (Reader::kPairs > 0)
      sum = fma(to_float(lows[t]) * group_factors(cells + t * cell_bytes).total_scale, minimum, sum);
    store(out + r * kLanes, sum);
  }
}

// `fetch()` is called once for each block.
template <int T, int R, class Reader, class Fetch>
INLINE void add_group(const Reader& weights, const uint8_t* cells, float* out, Fetch fetch) {
  constexpr int kCell = Reader::Panel::kCell, kStride = 3 * T * kCell;
  F parts[T][R] = {};
  // A lone token has so little else to do that finding its sub-scales counts. Unrolled, their places are constants.
  constexpr size_t kUnrolled = T == 1 && Reader::kUnrolled && kDirectBand > 1 ? kGroupBlocks : 1;
  _Pragma("GCC unroll 1") for (size_t first = 0; first < kGroupBlocks / kUnrolled; ++first) {
    UNROLL for (size_t i = 0; i < kUnrolled; ++i) {
      const size_t block = first * kUnrolled + i;
      fetch();
      if constexpr (Reader::kHalves) {
        add_block_by_halves(parts, weights, block, cells + block * kStride);
      } else {
        add_block_by_floats(parts, weights, block, cells + block * kStride);
      }
    }
  }
  out = afresh(out);  // or the sums would be kept from group to group, and crowd the parts out of the registers
  UNROLL for (int r = 0; r < R; ++r)
      finish_group<T>(weights, r, [&](int t) INLINED { return parts[t][r]; }, cells, kCell, kStride, out);
}

// One band, straight from the packed codes. Meanwhile every tile's next group is fetched, a block of each in turn.
template <class Format, int T>
__attribute__((noinline)) void multiply_groups_direct(const Matrix& m, int first, int tiles, const uint8_t* cells,
                                                      float* out) {
  constexpr int kShare = Format::kBytes / kGroupBlocks, kLines = (kShare + 63) / 64, R = direct_tiles(T);
  const size_t tile_bytes = m.tile_bytes, strip_bytes = tiles * tile_bytes;
  const uint8_t* const strip = m.data + first * tile_bytes;
  for (size_t at = 0; at < tile_bytes; at += Format::kBytes, cells += 3 * kGroupBlocks * T * kCellBytes) {
    size_t ahead = at + Format::kBytes < tile_bytes ? at + Format::kBytes : strip_bytes, turn = 0;
    const auto fetch = [&]() INLINED {
      UNROLL for (int r = 0; r < R; ++r) {
        UNROLL for (int line = 0; line < kLines; ++line) prefetch(strip, ahead + turn + 64 * line);
        if ((turn += tile_bytes) == strip_bytes) turn = 0, ahead += kShare;
      }
    };
    _Pragma("GCC unroll 1") for (int r = 0; r < tiles; r += R) {
      typename Format::Quads::Room rooms[R];
      const auto group = [&](int i) INLINED {
        return PackedGroup<Format>(m, strip + (i ? least(r + i, tiles - 1) : r) * tile_bytes + at, rooms[i]);
      };
      if constexpr (R == 1) {
        add_group<T, 1>(group(0), afresh(cells), out + r * kLanes, fetch);
      } else {
        add_group<T, 2>(PackedPair<Format>{{group(0), group(1)}}, afresh(cells), out + r * kLanes, fetch);
      }
    }
  }
}

template <class Reader, int T>
__attribute__((noinline)) void multiply_groups_panel(Reader weights, int steps, const uint8_t* cells, float* out,
                                                     Lookahead<kIntTiles>& shared) {
  Lookahead<kIntTiles> lookahead = shared;
  for (; steps; steps -= kGroupSteps, weights.panel += Reader::kBytes) {
    add_group<T, kIntTiles>(weights, cells, out, [&]() INLINED { lookahead.advance(); });
    cells += 3 * kGroupBlocks * T * Reader::Panel::kCell;
  }
  shared = lookahead;
}

template <class Format>
__attribute__((noinline)) void multiply_groups(const Matrix& m, int tile, int tiles, const Operands& o, int token,
                                               int tokens, float* sums, uint8_t* panel) {
  __builtin_memset(sums, 0, sizeof(float) * tokens * kStripRows);
  if (is_direct(o)) {
    return each_direct_band(o, sums, [&]<int T>(const uint8_t* cells, float* out) INLINED {
      multiply_groups_direct<Format, Format::kSlow ? 1 : T>(m, tile, tiles, cells, out);
    });
  }
  const int band = int_band(o);
  using Reader = Unpacked<Format, PanelFor<Format::kDotBits>>;
  const auto unpack = [&](const Tiles<kIntTiles>& some, Walk& walk, int steps) {
    Reader::template unpack<Format>(m, some, walk, steps, panel);
  };
  const auto calls = [&](int steps) { return (tokens + band - 1) / band * steps / 2; };
  const auto pass = [&](int i, int step, int steps, Lookahead<kIntTiles> lookahead) {
    for (int t = 0; t < tokens; t += band) {
      with_count<widest_band(dot_class(Format::kIs.value_bits))>(least(band, tokens - t), [&]<int T>() INLINED {
        const uint8_t* cells = o.data + (token + t) * o.token_bytes + step / 2 * 3 * T * Reader::Panel::kCell;
        multiply_groups_panel<Reader, T>({panel}, steps, cells, sums + t * kStripRows + i * kLanes, lookahead);
      });
    }
  };
  each_panel<kIntTiles>(m, tile, tiles, kIntPanelSteps, unpack, calls, pass);
}

}  // namespace
}  // namespace tokenloom
