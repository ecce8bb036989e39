// Compiled once per vector width and set of float instructions, with TOKENLOOM_TABLE as the table's name.
#include "attention.h"
#include "delta.h"
#include "multiply_float.h"
#include "outliers.h"
#include "peaks.h"
#include "round.h"
#include "rows.h"

namespace tokenloom {

extern const FloatKernels TOKENLOOM_TABLE;
const FloatKernels TOKENLOOM_TABLE = {
    .floats = {.band = [](const Operands&) { return kFloatBand; },
               .token_bytes = float_token_bytes,
               .prepare = prepare_float,
               .multiply = multiply_float,
               .exercise = exercise_float,
               .pays = float_pays},
    .float_attention = {.prepare = [](const Head&, float*) {}, .remember = remember, .attend = attend},
    .pack_floats = pack_floats,
    .pack_rounded = pack_rounded,
    .pack_codes = pack_codes,
    .read_row = read_row,
    .sum_magnitudes = sum_magnitudes,
    .set_aside = set_aside,
    .add_outliers = add_outliers,
    .finish = finish,
    .normalise = normalise,
    .combine = combine,
    .convolve = convolve,
    .delta = delta,
    .scan = scan,
    .rotate = rotate,
    .merge = merge,
    .conclude = conclude,
    .peak = peak,
    .weigh = weigh,
    .collect = collect,
    .read_memory = read_memory,
};

}  // namespace tokenloom
