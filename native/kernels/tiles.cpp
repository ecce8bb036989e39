// Quantised weights times many tokens on Intel's AMX, with the sums of multiply_int.h. AVX-512 does the rest.
//
// A panel's run of 32 columns is already the instruction's second operand. Activations are stored plus 128, because
// the emulator that tests this has only the unsigned form right; each run ends with what takes that out again.
#include "formats.h"
#include "multiply_grouped.h"
#include "panels.h"
#include "peaks.h"

namespace tokenloom {

extern const Multiplier small_codebooks_avx512vbmi;

namespace {

constexpr const Multiplier& kVectors = small_codebooks_avx512vbmi;
constexpr int kBand = 16, kRunColumns = 32, kBandCell = kBand * kRunColumns, R = kIntTiles;
static_assert(R == 2);

struct TilePanel {
  static constexpr int run_bytes(int) { return 9 * 64; }

  template <int Steps, class Quad>
  static INLINE void store_run(uint8_t* to, Quad quad) {
    static constexpr uint8_t kMinus128[4] = {0x80, 0x80, 0x80, 0x80};
    U term{};
    UNROLL for (int i = 0; i < 8; ++i) {
      const U codes[1] = {quad(i)};
      store(to + 64 * i, codes[0]);
      term = dot<8>(term, codes, kMinus128);
    }
    store(to + 512, term);
  }
};
constexpr int kRunBytes = TilePanel::run_bytes(2);

// Tiles 0 to 3 are two pairs of sums, 4 and 5 hold activations, and 6 and 7 weights.
struct alignas(64) Shapes {
  uint8_t palette = 1, unused[15] = {};
  uint16_t row_bytes[16] = {64, 64, 64, 64, kRunColumns, kRunColumns, 64, 64};
  uint8_t rows[16] = {kBand, kBand, kBand, kBand, kBand, kBand, kRunColumns / 4, kRunColumns / 4};
};

template <int Tile>
INLINE void load_tile(const uint8_t* from, size_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(Tile) : "memory");
}

// Sums one block into dots[R][kBand][kLanes].
template <int Pair>
INLINE void multiply_block(const uint8_t* panel, const uint8_t* cells, int runs, uint32_t* dots) {
  asm volatile("tilezero %%tmm%c0\n\ttilezero %%tmm%c1" : : "i"(2 * Pair), "i"(2 * Pair + 1));
  for (int run = 0; run < runs; ++run, panel += R * kRunBytes) {
    load_tile<4 + Pair>(cells += kBandCell, kRunColumns);
    load_tile<6>(panel, 64);
    load_tile<7>(panel + kRunBytes, 64);
    asm volatile("tdpbuud %%tmm6, %%tmm%c0, %%tmm%c1\n\ttdpbuud %%tmm7, %%tmm%c0, %%tmm%c2"
                 :
                 : "i"(4 + Pair), "i"(2 * Pair), "i"(2 * Pair + 1));
  }
  asm volatile("tilestored %%tmm%c3, (%0,%2,1)\n\ttilestored %%tmm%c4, (%1,%2,1)"
               :
               : "r"(dots), "r"(dots + kBand * kLanes), "r"(size_t{64}), "i"(2 * Pair), "i"(2 * Pair + 1)
               : "memory");
}

// The formula of `add_block`. With a function for both, GCC 12 allocates the AVX2 loops' registers differently.
INLINE void scale_block(const uint8_t* panel, const uint8_t* cells, int runs, bool has_offsets, const uint32_t* dots,
                        int tokens, float* out) {
  U terms[R] = {};
  F scales[R], offsets[R] = {};
  UNROLL for (int r = 0; r < R; ++r) {
    for (int run = 0; run < runs; ++run) terms[r] = terms[r] + load_words(panel + (run * R + r) * kRunBytes + 512);
    scales[r] = as_float(load_words(panel + runs * R * kRunBytes + 64 * r));
    if (has_offsets) offsets[r] = as_float(load_words(panel + runs * R * kRunBytes + 64 * (R + r)));
  }
  for (int t = 0; t < tokens; ++t, out += kStripRows) {
    const Factors& factors = *reinterpret_cast<const Factors*>(cells + t * kRunColumns);
    UNROLL for (int r = 0; r < R; ++r) {
      const F seeded = as_float(load_words(dots + (r * kBand + t) * kLanes) + terms[r] + factors.seed);
      F sum = fma(fma(seeded, splat(factors.scale), splat(factors.unround)), scales[r], load(out + r * kLanes));
      if (has_offsets) sum = fma(splat(factors.total), offsets[r], sum);
      store(out + r * kLanes, sum);
    }
  }
}

// The tiles work on one block while the vectors scale the one before.
void multiply_band(const Matrix& m, const uint8_t* panel, int steps, const uint8_t* cells, int tokens, float* out) {
  const bool has_offsets = m.offset != Offset::centre;
  const int block_runs = m.block / kRunColumns, blocks = (steps / 2 + block_runs - 1) / block_runs;
  const size_t panel_bytes = R * (block_runs * kRunBytes + (has_offsets ? 128 : 64)),
               cell_bytes = (block_runs + 1) * kBandCell;
  const auto runs = [&](int block) { return least(block_runs, steps / 2 - block * block_runs); };
  alignas(64) uint32_t dots[2][R * kBand * kLanes];
  for (int next = 0, block = -1; block < blocks; block = next++) {
    if (next < blocks) {
      const uint8_t *weights = panel + next * panel_bytes, *values = cells + next * cell_bytes;
      next % 2 ? multiply_block<1>(weights, values, runs(next), dots[1])
               : multiply_block<0>(weights, values, runs(next), dots[0]);
    }
    if (block < 0) continue;
    scale_block(panel + block * panel_bytes, cells + block * cell_bytes, runs(block), has_offsets, dots[block % 2],
                tokens, out);
  }
}

// The same with the sums of multiply_grouped.h, for one group whose sub-blocks are runs.
template <class Reader>
void multiply_group(const Reader& weights, const uint8_t* cells, int tokens, float* out) {
  alignas(64) uint32_t dots[2][R * kBand * kLanes];
  F parts[kBand][R] = {};
  for (int next = 0, block = -1; block < kGroupBlocks; block = next++) {
    if (next < kGroupBlocks) {
      const uint8_t* values = cells + next * 2 * kBandCell;
      next % 2 ? multiply_block<1>(weights.at(next, 0), values, 1, dots[1])
               : multiply_block<0>(weights.at(next, 0), values, 1, dots[0]);
    }
    for (int r = 0; block >= 0 && r < R; ++r) {
      const U term = load_words(weights.at(block, 0) + r * kRunBytes + 512);
      const F sub_scale = as_float(weights.sub_scale(r, block, 0));
      for (int t = 0; t < tokens; ++t) {
        const GroupFactors& factors = group_factors(cells + block * 2 * kBandCell + t * kRunColumns);
        const U seeded = load_words(dots[block % 2] + (r * kBand + t) * kLanes) + term +
                         (Reader::kPairs ? kRounderBits : factors.seeds[0]);
        parts[t][r] = fma(times_sub_scale(seeded, sub_scale), splat(factors.scale), parts[t][r]);
      }
    }
  }
  for (int t = 0; t < tokens; ++t) {
    UNROLL for (int r = 0; r < R; ++r) finish_group<1>(
        weights, r, [&](int) INLINED { return parts[t][r]; }, cells + t * kRunColumns, 0, 2 * kBandCell,
        out + t * kStripRows);
  }
}

bool on_tiles(const Operands& o) {
  return o.tokens >= kBand && o.block % kRunColumns == 0 && o.sub_block % kRunColumns == 0 &&
         (o.columns + kLanes - 1) / kLanes % 2 == 0;
}

// A band is always 16 tokens wide. A cell is a token's Factors, or its values for a run.
size_t token_bytes(const Operands& o) {
  if (!on_tiles(o)) return kVectors.token_bytes(o);
  return size_t{kRunColumns} * ((o.columns + kRunColumns - 1) / kRunColumns + (o.columns + o.block - 1) / o.block);
}

void prepare(const float* row, const Operands& o, int token) {
  if (!on_tiles(o)) return kVectors.prepare(row, o, token);
  uint8_t* first = o.data + (token - token % kBand) * o.token_bytes + token % kBand * kRunColumns;
  bool second = true;
  const auto store_step = [&](uint8_t*& cell, U values) INLINED {
    second = !second;
    store_bytes(second ? cell + kLanes : cell += kBandCell, values + 128u);
    return U{};
  };
  o.sub_block ? quantise_groups(row, o, o.centre, first, kBandCell, store_step)
              : quantise(row, o, o.centre, first, kBandCell, store_step);
}

// Calls `f.template operator()<Format>()` for the formats with sub-scales that `on_tiles` lets in.
template <class Function>
INLINE void with_whole_blocks(const Matrix& m, Function f) {
  with_grouping(m, [&]<class Format>() INLINED {
    if constexpr (Format::kIs.sub_block == kRunColumns) f.template operator()<Format>();
  });
}

void multiply(const Matrix& m, int tile, int tiles, const Operands& o, int token, int tokens, float* sums,
              uint8_t* panel) {
  if (!on_tiles(o)) return kVectors.multiply(m, tile, tiles, o, token, tokens, sums, panel);
  static constexpr Shapes kShapes;
  asm volatile("ldtilecfg %0" : : "m"(kShapes));
  __builtin_memset(sums, 0, sizeof(float) * tokens * kStripRows);
  const auto unpack = [&](const Tiles<R>& group, Walk& walk, int steps) {
    if (m.has_sub_scales) {
      return with_whole_blocks(m, [&]<class Format>() INLINED {
        Unpacked<Format, TilePanel>::template unpack<Format>(m, group, walk, steps, panel);
      });
    }
    with_codes(m, [&]<class C>() INLINED { unpack_panel<AnyFormat<C, 2>, TilePanel>(m, group, walk, steps, panel); });
  };
  const auto calls = [&](int) { return (tokens + kBand - 1) / kBand; };
  const auto pass = [&](int i, int step, int steps, Lookahead<R> lookahead) {
    const size_t cell = step / 2 + step * kLanes / o.block;
    for (int t = 0; t < tokens; t += kBand) {
      lookahead.advance();
      const uint8_t* cells = o.data + (token + t) * o.token_bytes + cell * kBandCell;
      float* const out = sums + t * kStripRows + i * kLanes;
      if (!m.has_sub_scales) {
        multiply_band(m, panel, steps, cells, least(kBand, tokens - t), out);
        continue;
      }
      with_whole_blocks(m, [&]<class Format>() INLINED {
        for (int g = 0; g < steps / kGroupSteps; ++g) {
          using Reader = Unpacked<Format, TilePanel>;
          multiply_group(Reader{panel + g * Reader::kBytes}, cells + g * 2 * kGroupBlocks * kBandCell,
                         least(kBand, tokens - t), out);
        }
      });
    }
  };
  each_panel<R>(m, tile, tiles, kIntPanelSteps, unpack, calls, pass);
  asm volatile("tilerelease");
}

// Scaling short blocks may cost more than the tiles save, so the two ways race on a strip of Q4_0's layout.
bool pays() {
  constexpr int kColumns = 512, kTokens = 96;
  static uint8_t weights[kStripRows * kColumns / 32 * 18];
  Matrix m{};
  m.data = weights;
  m.rows = kStripRows, m.columns = kColumns, m.bits = 4, m.number = Number::f16, m.group = m.block = 32;
  derive_fields(m);
  uint8_t* memory =
      static_cast<uint8_t*>(__builtin_calloc(1, 64 + kPanelBytes + kTokens * (2 * kColumns + 4 * kStripRows)));
  if (!memory) return false;
  uint8_t* panel = memory + (-reinterpret_cast<uintptr_t>(memory) & 63);
  Operands o{panel + kPanelBytes, Operand::int8, kColumns, 32, 8, 4, 0, Unpacking::quick, false, kTokens, 0};
  float* sums = reinterpret_cast<float*>(o.data + 2 * kColumns * kTokens);
  const auto race = [&](auto bytes, auto run) {
    o.token_bytes = bytes(o);
    return fewest_ticks([&] { run(m, 0, kStripTiles, o, 0, kTokens, sums, panel); });
  };
  const bool faster = race(token_bytes, multiply) < race(kVectors.token_bytes, kVectors.multiply);
  __builtin_free(memory);
  return faster;
}

}  // namespace

extern const Multiplier TOKENLOOM_TABLE;
const Multiplier TOKENLOOM_TABLE = {
    .band = [](const Operands& o) { return on_tiles(o) ? kBand : kVectors.band(o); },
    .token_bytes = token_bytes,
    .prepare = prepare,
    .multiply = multiply,
    .exercise = [](int rounds) { return kVectors.exercise(rounds); },
    .pays = pays,
};

}  // namespace tokenloom
