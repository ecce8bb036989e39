// Rounding float weights to codes, with a search for each group's scale. A lane owns a row.
#pragma once

#include "pack.h"

namespace tokenloom {
namespace {

// Weights become scale * (code - zero).
struct Grid {
  F scale, zero;
};

// Keeps the grid with the least squared error, each error weighted by the size of its weight: large weights matter
// more to a model than their share of the plain error.
class GridSearch {
 public:
  GridSearch(const float* weights, int columns, float top_code) : weights_(weights), columns_(columns), top_(top_code) {
    F squares{};
    for (int i = 0; i < columns; ++i) squares = fma(weight(i), weight(i), squares);
    floor_ = squares / static_cast<float>(columns);
  }

  // Rounds on `grid`, then refits the scale to those codes by least squares.
  INLINE void attempt(Grid grid) {
    const F inverse = reciprocal(grid.scale), low = F{} - grid.zero, high = splat(top_) - grid.zero;
    F cross{}, norm{};
    for (int i = 0; i < columns_; ++i) {
      const F x = weight(i), q = min(high, max(low, fma(x, inverse, splat(kRounder)) - kRounder));
      const F weighted = fma(x, x, floor_) * q;
      cross = fma(weighted, x, cross);
      norm = fma(weighted, q, norm);
    }
    const F scale = select(norm > 0.0f, cross / norm, grid.scale), gain = scale * cross;
    const Mask better = gain > gain_;
    best_ = first_ ? Grid{scale, grid.zero} : Grid{select(better, scale, best_.scale), select(better, grid.zero, best_.zero)};
    gain_ = first_ ? gain : select(better, gain, gain_);
    first_ = false;
  }

  // NaN if a weight is not finite.
  Grid best() const { return {best_.scale + (floor_ - floor_), best_.zero}; }
  INLINE F weight(int column) const { return load(weights_ + column * kLanes); }
  static INLINE F reciprocal(F x) { return select(abs(x) > 0.0f, splat(1.0f) / x, F{}); }

 private:
  const float* weights_;
  int columns_;
  float top_;
  F floor_, gain_{};
  Grid best_{};
  bool first_ = true;
};

Grid choose_grid(const Matrix& m, const float* weights, int columns) {
  const float top = static_cast<float>((1 << m.bits) - 1), centre = static_cast<float>(m.centre);
  GridSearch search(weights, columns, top);
  F low{}, high{};
  for (int i = 0; i < columns; ++i) {
    low = min(low, search.weight(i));
    high = max(high, search.weight(i));
  }
  if (m.offset == Offset::centre) {
    // The scale's sign puts the largest weight on the negative side, which has one code more.
    const F extreme = select(high > F{} - low, high, low);
    const int reach = m.bits == 8 ? 1 : 6;
    for (int i = -reach; i <= reach; ++i) search.attempt({extreme / -(centre + 0.2f * i), splat(centre)});
  } else {
    for (int i = -2; i <= 10; ++i) {
      const F scale = (high - low) / (top + 0.2f * i);
      const F zero = splat(0.5f * top) - (high + low) * 0.5f * GridSearch::reciprocal(scale);
      search.attempt({scale, clamp(nearest(zero), 0, top)});
    }
  }
  return search.best();
}

void pack_rounded(const Source& from, Number number, const Matrix& m, int tile, uint32_t* lanes) {
  const uint32_t* end = read_lanes(from, tile, lanes);
  for (uint32_t* column = lanes; column < end && number != Number::f32; column += kLanes) {
    uint8_t halves[2 * kLanes];
    store_raw(halves, column, number);
    store(column, number == Number::f16 ? load_halves(halves) : as_float(load_words(column) << 16));
  }

  uint8_t* to = m.data + tile * m.tile_bytes;
  const float top = static_cast<float>((1 << m.bits) - 1);
  for (int first = 0; first < m.columns; first += m.group) {
    const float* weights = reinterpret_cast<const float*>(lanes + first * kLanes);
    const int columns = least(m.group, m.columns - first);
    const Grid grid = choose_grid(m, weights, columns);
    store_halves(to, grid.scale);
    const F inverse = GridSearch::reciprocal(load_halves(to));
    if (m.offset == Offset::zero_point) {
      uint32_t zeros[kLanes];
      store(zeros, nearest_int(grid.zero));
      store_small(to + m.offsets_at, zeros, m.small_bits);
    }
    to += m.header_bytes;
    for (int column = 0; column < columns; column += kLanes, to += m.step_bytes) {
      store_step(m, to, [&](int i) INLINED {
        const F code = fma(load(weights + (column + i) * kLanes), inverse, grid.zero);
        return nearest_int(clamp(code, 0, top)) & ((1u << m.bits) - 1);
      });
    }
  }
}

}  // namespace
}  // namespace tokenloom
