// The formats that the integer kernels are compiled for. Knowing a format changes speed and never results.
#pragma once

#include "decode.h"

namespace tokenloom {
namespace {

// A block is multiplied in unrolled runs of `Steps` steps. With `Single`, it is one run, and `Offsets` is known.
template <int Steps, bool Single, bool Offsets = false>
struct Runs {
  static constexpr int kSteps = Steps;
  static constexpr bool kSingle = Single, kOffsets = Offsets;
};

// Any headers and blocks, if they are whole runs.
template <class C, int Steps>
struct AnyFormat {
  using Codes = C;
  using Run = Runs<Steps, false>;

  static INLINE bool fits(const Matrix& m) {
    return C::fit(m) && m.block % (Steps * kLanes) == 0 && m.steps % Steps == 0;
  }
  static INLINE Matrix pin(Matrix m) { return m; }
};

// Float16 scales for each block, or with `SmallBits` for each 256 columns, with a sub-scale for each block.
template <class C, int Block, Offset O = Offset::centre, int SmallBits = 0>
struct KnownFormat {
  using Codes = C;
  using Run = Runs<Block / kLanes, true, O != Offset::centre>;
  static constexpr int kGroup = SmallBits ? 256 : Block;

  static INLINE bool fits(const Matrix& m) {
    return C::fit(m) && m.number == Number::f16 && m.block == Block && m.group == kGroup && m.offset == O &&
           m.small_bits == SmallBits && m.columns % Block == 0;
  }

  // A copy in which the compiler knows the fields that the inner loops would branch on.
  static INLINE Matrix pin(Matrix m) {
    m.number = Number::f16;
    m.block = Block;
    m.blocks_per_group = kGroup / Block;
    m.offset = O;
    m.small_bits = SmallBits;
    m.has_sub_scales = SmallBits != 0;
    return m;
  }
};

template <class... Formats, class Function>
INLINE bool with_first_fit(const Matrix& m, Function f) {
  return ((Formats::fits(m) && (f.template operator()<Formats>(), true)) || ...);
}

// Calls `f.template operator()<Format>()` for a quantised matrix.
template <class Function>
INLINE void with_format(const Matrix& m, Function f) {
#if !defined(TOKENLOOM_PORTABLE)
  constexpr Offset kCentre = Offset::centre, kMinimum = Offset::minimum;
  if (with_first_fit<KnownFormat<Codes<4>, 32>,                 // Q4_0
                     KnownFormat<Codes<5>, 32>,                 // Q5_0
                     KnownFormat<Codes<8>, 32>,                 // Q8_0, and bits=8
                     KnownFormat<Codes<4, 6>, 32>,              // bits=4
                     KnownFormat<Codes<2>, 16, kMinimum, 4>,    // Q2_K
                     KnownFormat<Codes<3>, 16, kCentre, 6>,     // Q3_K
                     KnownFormat<Codes<4>, 32, kMinimum, 6>,    // Q4_K
                     KnownFormat<Codes<5>, 32, kMinimum, 6>,    // Q5_K
                     KnownFormat<Codes<6>, 16, kCentre, 8>,     // Q6_K
                     KnownFormat<Codes<4, 8>, 32, kCentre, 6>,  // IQ4_XS
                     AnyFormat<Codes<4>, 2>>(m, f)) {           // GPTQ, AWQ and Q4_1
    return;
  }
#endif
  with_codes(m, [&]<class C>() INLINED { f.template operator()<AnyFormat<C, 1>>(); });
}

}  // namespace
}  // namespace tokenloom
