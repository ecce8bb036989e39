// The formats of permutes.h, for CPUs with AVX-512 VBMI. AVX-512 VNNI does the rest.
#include "permutes.h"

namespace tokenloom {

extern const IntegerKernels integers_avx512vnni;

namespace {

constexpr const Multiplier& kOthers = integers_avx512vnni.integers;

void multiply(const Matrix& m, int tile, int tiles, const Operands& o, int token, int tokens, float* sums,
              uint8_t* panel) {
  if (o.unpacking != Unpacking::small_codebook) return kOthers.multiply(m, tile, tiles, o, token, tokens, sums, panel);
  with_grouping(m, [&]<class Format>() INLINED {
    if constexpr (Format::kCoded && Format::kIs.bits > 1)
      multiply_permuted<Format::kIndex>(m, tile, tiles, o, token, tokens, sums, panel);
  });
}

}  // namespace

extern const Multiplier TOKENLOOM_TABLE;
const Multiplier TOKENLOOM_TABLE = {
    .band = [](const Operands& o) { return kOthers.band(as_quick(o)); },
    .token_bytes = [](const Operands& o) { return kOthers.token_bytes(as_quick(o)); },
    .prepare = [](const float* row, const Operands& o, int token) { kOthers.prepare(row, as_quick(o), token); },
    .multiply = multiply,
    .exercise = [](int rounds) { return kOthers.exercise(rounds); },
    .pays = [] { return true; },
};

}  // namespace tokenloom
