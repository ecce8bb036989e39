// Choosing the activations of a token that are not rounded. docs/same-bits.md gives the rule.
#pragma once

#include "kernels.h"

namespace tokenloom {

constexpr int most_outliers(int columns) { return 32 + columns / 4; }

struct SplitRow {
  const float* rest;  // the row, with zeros for its outliers
  Outlier* outliers;  // the largest first
  int count;
};

size_t split_scratch_bytes(int columns);

// The result lies in `scratch`.
SplitRow split_outliers(const Kernels& k, const float* row, int columns, uint8_t* scratch);

}  // namespace tokenloom
