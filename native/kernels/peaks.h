// Loops of nothing but multiply-adds. They measure a CPU's peak, and settle which instruction it runs faster.
#pragma once

#include "lanes.h"

namespace tokenloom {
namespace {

constexpr int kChains = 12;  // enough to hide any latency

template <class Part, class Update>
INLINE void repeat(int rounds, Update update) {
  Part sums[kChains] = {}, operand{};
  for (int i = 0; i < rounds; ++i) {
    UNROLL for (int j = 0; j < kChains; ++j) {
      operand = pinned(operand);
      sums[j] = pinned(update(sums[j], operand));
    }
  }
}

// Four-bit codes, which the CPU multiplies fastest, with no unpacking, widening or scaling.
inline int64_t exercise_int(int rounds) {
  constexpr int kQuads = dot_quads(4);
  uint8_t cell[16] = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16};
  asm volatile("" : "+m"(cell));
  repeat<Words>(rounds, [&](Words sum, Words x) INLINED {
    Words codes[kQuads];
    UNROLL for (int q = 0; q < kQuads; ++q) codes[q] = x;
    return dot<dot_class(4)>(sum, codes, cell);
  });
  return int64_t{rounds} * kChains * kQuads * TOKENLOOM_PART_BYTES;
}

inline int64_t exercise_float(int rounds) {
  repeat<Floats>(rounds, [](Floats sum, Floats x) INLINED { return fma(x, x, sum); });
  return int64_t{rounds} * kChains * kPartLanes;
}

#if !defined(TOKENLOOM_PORTABLE)
// Some instructions give the same bits as the several that each replaces, and their throughput differs between makers.
// So the choice is made by a race of some microseconds.
template <class Work>
INLINE uint64_t fewest_ticks(Work work) {
  uint64_t best = UINT64_MAX;
  for (int attempt = 0; attempt < 16; ++attempt) {
    const uint64_t start = ticks();
    work();
    const uint64_t taken = ticks() - start;
    if (taken < best) best = taken;
  }
  return best;
}

template <class Part, class Update>
INLINE uint64_t ticks_of(Update update) {
  return fewest_ticks([&]() INLINED { repeat<Part>(1024, update); });
}
#endif

inline bool float_pays() {
#if defined(TOKENLOOM_DOT_PAIRS)
  return ticks_of<Floats>([](Floats sum, Floats x) INLINED { return dot_pairs((Words)x, (Words)x, sum); }) <
         ticks_of<Floats>([](Floats sum, Floats x) INLINED { return fma(x, x, fma(x, x, sum)); });
#else
  return true;
#endif
}

inline bool int_pays() {
#if defined(__ARM_FEATURE_MATMUL_INT8)
  const auto once = [](Words sum, Words x)
                        INLINED { return (Words)vdotq_s32((int32x4_t)sum, (int8x16_t)x, (int8x16_t)x); };
  // By a margin, since its sums have to be unzipped.
  return 3 * ticks_of<Words>([](Words sum, Words x) INLINED { return dot_square(sum, x, x); }) <
         2 * ticks_of<Words>([&](Words sum, Words x) INLINED { return once(once(sum, x), x); });
#else
  return true;
#endif
}

}  // namespace
}  // namespace tokenloom
