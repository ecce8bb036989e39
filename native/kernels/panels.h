// How a run of codes is kept in a panel, and multiplied from there by a band of tokens. Every way gives the exact sums.
#pragma once

#include "int_operands.h"
#include "strip.h"

namespace tokenloom {
namespace {

constexpr int kIntPanelSteps = kIntTiles > 2 ? 16 : 32;  // so that a panel stays in L1

// A panel holds, for each block: each run of each of R tiles, R scales, and R offsets if there are any.
template <class Format, class Panel>
__attribute__((noinline)) void unpack_panel(const Matrix& matrix, const Tiles<kIntTiles>& tiles, Walk& position,
                                            int steps, uint8_t* panel) {
  using C = typename Format::Codes;
  constexpr int R = kIntTiles, kSteps = Format::Run::kSteps;
  const Matrix m = Format::pin(matrix);
  Walk walk = position;
  for (const int end = walk.steps_left - steps; walk.steps_left > end;) {
    int left = walk.enter(m);
    do {
      UNROLL for (int r = 0; r < R; ++r, panel += Panel::run_bytes(kSteps)) {
        const uint8_t* codes = tiles.tile[r] + walk.codes;
        Panel::template store_run<kSteps>(
            panel, [&](int i) INLINED { return C::quad(m, codes + i / 4 * C::kStepBytes, i % 4); });
      }
      walk.codes += kSteps * C::kStepBytes;
    } while (!Format::Run::kSingle && (left -= kSteps));
    UNROLL for (int r = 0; r < R; ++r) {
      const F scale = walk.scale(m, tiles.tile[r]);
      store(panel + 64 * r, scale);
      if (m.offset != Offset::centre) store(panel + 64 * (R + r), walk.offset(m, tiles.tile[r], scale));
    }
    panel += 64 * R * (m.offset != Offset::centre ? 2 : 1);
  }
  position = walk;
}

// Adds a run's dot products. `quad(r, i)` gives quad i of the run for tile r.
template <int Bits, int Steps, int R, int T, class Quad>
INLINE void add_dots(U (&dots)[T][R], Quad quad, const uint8_t* cells) {
  constexpr int kQuads = dot_quads(Bits), kNarrow = narrow_quads(Bits);
  U narrow[T][R] = {};
  UNROLL for (int first = 0; first < 4 * Steps; first += kQuads) {
    U quads[R][kQuads];
    UNROLL for (int i = 0; i < R * kQuads; ++i) quads[i % R][i / R] = quad(i % R, first + i / R);
    UNROLL for (int t = 0; t < T; ++t) {
      UNROLL for (int r = 0; r < R; ++r) {
        U& sum = kNarrow ? narrow[t][r] : dots[t][r];
        sum = dot<Bits>(sum, quads[r], cells + (first / 4 * T + t) * kCellBytes + first % 4 * 4);
        if constexpr (kNarrow > 0) {
          if ((first + kQuads) % kNarrow && first + kQuads < 4 * Steps) continue;
          dots[t][r] = dots[t][r] + widen<Bits>(sum);
          sum = U{};
        }
      }
    }
  }
}

// The quads as they are.
template <int Bits>
struct PlainPanel {
  static constexpr int kBits = Bits, kCell = kCellBytes;
  static constexpr int run_bytes(int steps) { return 256 * steps; }

  template <int Steps, class Quad>
  static INLINE void store_run(uint8_t* to, Quad quad) {
    UNROLL for (int i = 0; i < 4 * Steps; ++i) store(to + 64 * i, for_dot<Bits>(quad(i)));
  }

  template <int Steps, int R, int T>
  static INLINE void add_run(U (&dots)[T][R], const uint8_t* from, const uint8_t* cells) {
    add_dots<Bits, Steps>(
        dots, [&](int r, int i) INLINED { return load_once(from + r * run_bytes(Steps) + 64 * i); }, cells);
  }
};

#if defined(TOKENLOOM_SHORT_OPERANDS)
// Whole bytes overflow AVX2's byte multiplier, so they go as 16-bit numbers through Winograd's inner product:
//   w0 a0 + w2 a2 = (w0 + a2) (w2 + a0) - w0 w2 - a0 a2
// which halves the multiplications. The weights' term follows each run, and the activations' is in their seed.
struct ShortPanel {
  static constexpr int kBits = 8, kCell = 2 * kCellBytes;
  static constexpr int run_bytes(int steps) { return 512 * steps + 64; }

  template <int Steps, class Quad>
  static INLINE void store_run(uint8_t* to, Quad quad) {
    U term{};
    UNROLL for (int i = 0; i < 4 * Steps; ++i) {
      const U codes = quad(i);
      UNROLL for (int p = 0; p < kParts; ++p) {
        const Shorts low = spread_pair<0>(codes.part[p]), high = spread_pair<2>(codes.part[p]);
        write(to + 128 * i + 64 * p, low);
        write(to + 128 * i + 64 * p + 32, high);
        term.part[p] = pinned(term.part[p] - multiply_shorts(low, high));
      }
    }
    store(to + 512 * Steps, term);
  }

  template <int Steps, int R, int T>
  static INLINE void add_run(U (&dots)[T][R], const uint8_t* from, const uint8_t* cells) {
    static_assert(R == 1);
    UNROLL for (int t = 0; t < T; ++t) dots[t][0] = dots[t][0] + load_words(from + 512 * Steps);
    UNROLL for (int i = 0; i < 4 * Steps; ++i) {
      Shorts weights[2 * kParts];  // pinned, or GCC loads them again for each token, and loads become the limit
      UNROLL for (int j = 0; j < 2 * kParts; ++j) weights[j] = pinned(read<Shorts>(from + 128 * i + 32 * j));
      UNROLL for (int t = 0; t < T; ++t) {
        const uint8_t* cell = cells + (i / 4 * T + t) * kCell + i % 4 * 8;
        const Shorts low = (Shorts)(Words{} + read<uint32_t>(cell)),
                     high = (Shorts)(Words{} + read<uint32_t>(cell + 4));
        UNROLL for (int p = 0; p < kParts; ++p) {
          Words& sum = dots[t][0].part[p];
          sum = pinned(sum + multiply_shorts(weights[2 * p] + high, weights[2 * p + 1] + low));
        }
      }
    }
  }
};

// Small pairs of weights cannot overflow the byte multiplier, even with activations that are raised by 128 to make them
// unsigned. The weights' term takes that back.
struct SmallPairPanel {
  static constexpr int kBits = 8, kCell = kCellBytes;
  static constexpr int run_bytes(int steps) { return 256 * steps + 64; }

  template <int Steps, class Quad>
  static INLINE void store_run(uint8_t* to, Quad quad) {
    U term{};
    UNROLL for (int i = 0; i < 4 * Steps; ++i) {
      const U values = for_dot<8>(quad(i));
      store(to + 64 * i, values);
      UNROLL for (int p = 0; p < kParts; ++p) term.part[p] -=
          widen((Words)multiply_bytes(Words{} + 0x80808080, values.part[p]));
    }
    store(to + 256 * Steps, term);
  }

  template <int Steps, int R, int T>
  static INLINE void add_run(U (&dots)[T][R], const uint8_t* from, const uint8_t* cells) {
    static_assert(R == 1);
    UNROLL for (int t = 0; t < T; ++t) dots[t][0] = dots[t][0] + load_words(from + 256 * Steps);
    UNROLL for (int i = 0; i < 4 * Steps; ++i) {
      const U weights = pinned(load_words(from + 64 * i));
      UNROLL for (int t = 0; t < T; ++t) {
        const Words quad = Words{} + read<uint32_t>(cells + (i / 4 * T + t) * kCell + i % 4 * 4);
        UNROLL for (int p = 0; p < kParts; ++p) {
          Words& sum = dots[t][0].part[p];
          sum = pinned(sum + widen((Words)multiply_bytes(quad, weights.part[p])));
        }
      }
    }
  }
};

template <int Bits>
struct PanelFor : PlainPanel<Bits> {};
template <>
struct PanelFor<8> : ShortPanel {};

#elif defined(__ARM_FEATURE_MATMUL_INT8)
// Arm's matrix instruction multiplies two rows by two tokens over eight columns, so two quads are zipped together.
template <int Bits>
struct PanelFor : PlainPanel<Bits> {
  template <int Steps, class Quad>
  static INLINE void store_run(uint8_t* to, Quad quad) {
    UNROLL for (int i = 0; i < 4 * Steps; i += 2) {
      const U a = for_dot<Bits>(quad(i)), b = for_dot<Bits>(quad(i + 1));
      UNROLL for (int p = 0; p < kParts; ++p, to += 32) {
        write(to, __builtin_shufflevector(a.part[p], b.part[p], 0, 4, 1, 5));
        write(to + 16, __builtin_shufflevector(a.part[p], b.part[p], 2, 6, 3, 7));
      }
    }
  }

  template <int Steps, int R, int T>
  static INLINE void add_run(U (&dots)[T][R], const uint8_t* from, const uint8_t* cells) {
    static_assert(R == 1);
    constexpr int kPairs = (T + 1) / 2;
    Words squares[kPairs][2 * kParts] = {};  // two rows of one token, then of the other
    UNROLL for (int i = 0; i < 2 * Steps; ++i) {
      Words tokens[kPairs];
      UNROLL for (int pair = 0; pair < kPairs; ++pair) {
        const uint8_t* cell = cells + (i / 2 * T + 2 * pair) * kCellBytes + i % 2 * 8;
        tokens[pair] = (Words)vcombine_u8(vld1_u8(cell), vld1_u8(cell + (2 * pair + 1 < T ? kCellBytes : 0)));
      }
      UNROLL for (int j = 0; j < 2 * kParts; ++j) {
        const Words rows = read<Words>(from + 128 * i + 16 * j);
        UNROLL for (int pair = 0; pair < kPairs; ++pair) squares[pair][j] =
            dot_square(squares[pair][j], tokens[pair], rows);
      }
    }
    UNROLL for (int t = 0; t < T; ++t) {
      UNROLL for (int p = 0; p < kParts; ++p) {
        const Words a = squares[t / 2][2 * p], b = squares[t / 2][2 * p + 1];
        dots[t][0].part[p] +=
            t % 2 ? __builtin_shufflevector(a, b, 2, 3, 6, 7) : __builtin_shufflevector(a, b, 0, 1, 4, 5);
      }
    }
  }
};

#else
template <int Bits>
struct PanelFor : PlainPanel<Bits> {};
#endif

}  // namespace
}  // namespace tokenloom
