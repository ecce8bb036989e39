// Compiled once per way of multiplying bytes, with TOKENLOOM_TABLE as the table's name.
#include "multiply_int.h"
#include "peaks.h"

namespace tokenloom {

extern const Multiplier TOKENLOOM_TABLE;
const Multiplier TOKENLOOM_TABLE = {
    .band = int_band,
    .token_bytes = int_token_bytes,
    .prepare = prepare_int,
    .multiply = multiply_int,
    .exercise = exercise_int,
    .pays = int_pays,
};

}  // namespace tokenloom
