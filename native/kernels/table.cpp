// Compiled once per instruction set, with TOKENLOOM_KERNELS as the table's name.
#include "attention.h"
#include "multiply_float.h"
#include "multiply_int.h"
#include "round.h"
#include "rows.h"

namespace tokenloom {
namespace {

void multiply(const Matrix& m, int tile, int tiles, const Operands& o, int token, int tokens, float* sums, uint8_t* panel) {
  (o.kind == Operand::int8 ? multiply_int : multiply_float)(m, tile, tiles, o, token, tokens, sums, panel);
}

}  // namespace

extern const Kernels TOKENLOOM_KERNELS;
const Kernels TOKENLOOM_KERNELS = {
    .float_band = kFloatBand,
    .int_band = kIntBand,
    .pack_floats = pack_floats,
    .pack_rounded = pack_rounded,
    .pack_codes = pack_codes,
    .read_row = read_row,
    .prepare = prepare,
    .multiply = multiply,
    .finish = finish,
    .normalise = normalise,
    .rotate = rotate,
    .remember = remember,
    .attend = attend,
    .merge = merge,
    .conclude = conclude,
    .peak = peak,
    .weigh = weigh,
    .collect = collect,
    .read_memory = read_memory,
    .pays = pays,
};

}  // namespace tokenloom
