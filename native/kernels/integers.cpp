// Compiled once per way of multiplying bytes, with TOKENLOOM_TABLE as the table's name.
#include "attention_int.h"
#include "multiply_int.h"
#include "peaks.h"

namespace tokenloom {

extern const IntegerKernels TOKENLOOM_TABLE;
const IntegerKernels TOKENLOOM_TABLE = {
    .integers = {.band = int_band,
                 .token_bytes = int_token_bytes,
                 .prepare = prepare_int,
                 .multiply = multiply_int,
                 .exercise = exercise_int,
                 .pays = int_pays},
    .integer_attention = {.prepare = round_query, .remember = remember_int, .attend = attend_int},
};

}  // namespace tokenloom
