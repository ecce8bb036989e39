#pragma once

#include "args.h"
#include "kernels.h"

namespace tokenloom {

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }
constexpr int bytes_of(Number number) { return number == Number::f32 ? 4 : number == Number::e4m3 ? 1 : 2; }

Number parse_number(const Args& args, std::string_view name);

// The shape and format in `args`, checked, with the derived fields set and no data.
Matrix parse_layout(const Args& args);

// The same, bound to its "data".
Matrix parse_matrix(const Args& args, bool writable);

}  // namespace tokenloom
