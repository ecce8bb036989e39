// The formats without sub-scales that the integer kernels are compiled for.
// Knowing a format changes speed and never results.
#pragma once

#include "decode.h"

namespace tokenloom {
namespace {

// A block is multiplied in unrolled runs of `Steps` steps. With `Single`, it is one run, and has no offset.
template <int Steps, bool Single>
struct Runs {
  static constexpr int kSteps = Steps;
  static constexpr bool kSingle = Single;
};

// Any headers and blocks, if they are whole runs.
template <class C, int Steps>
struct AnyFormat {
  using Codes = C;
  using Run = Runs<Steps, false>;

  static INLINE bool fits(const Matrix& m) {
    return C::fit(m) && m.block % (Steps * kLanes) == 0 && m.steps % Steps == 0;
  }
  static INLINE Matrix pin(Matrix m) {
    m.has_sub_scales = false;
    return m;
  }
};

// Centred codes with a float16 scale for each 32 columns.
template <class C>
struct KnownFormat {
  using Codes = C;
  static constexpr int kBlock = 32;
  using Run = Runs<kBlock / kLanes, true>;

  static INLINE bool fits(const Matrix& m) {
    return C::fit(m) && m.number == Number::f16 && m.group == kBlock && m.offset == Offset::centre &&
           m.columns % kBlock == 0 && m.block == kBlock;
  }

  // A copy in which the compiler knows the fields that the inner loops would branch on.
  static INLINE Matrix pin(Matrix m) {
    m.number = Number::f16;
    m.block = kBlock;
    m.blocks_per_group = 1;
    m.offset = Offset::centre;
    m.has_sub_scales = false;
    return m;
  }
};

template <class... Formats, class Function>
INLINE bool with_first_fit(const Matrix& m, Function f) {
  return ((Formats::fits(m) && (f.template operator()<Formats>(), true)) || ...);
}

// Calls `f.template operator()<Format>()` for a quantised matrix without sub-scales.
template <class Function>
INLINE void with_format(const Matrix& m, Function f) {
#if !defined(TOKENLOOM_PORTABLE)
  if (with_first_fit<KnownFormat<Codes<4>>,            // Q4_0
                     KnownFormat<Codes<5>>,            // Q5_0
                     KnownFormat<Codes<8>>,            // Q8_0, and bits=8
                     KnownFormat<Codes<4, 6>>,         // bits=4
                     AnyFormat<Codes<4>, 2>>(m, f)) {  // GPTQ, AWQ and Q4_1
    return;
  }
#endif
  with_codes(m, [&]<class C>() INLINED { f.template operator()<AnyFormat<C, 1>>(); });
}

}  // namespace
}  // namespace tokenloom
