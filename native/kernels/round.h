// Rounding float weights to codes, with a search for each group's scale. A lane owns a row.
#pragma once

#include "pack.h"

namespace tokenloom {
namespace {

constexpr int kPairAttempts = 12;
constexpr float kPairStep = 0.6f;

// Weights become scale * value(code - zero).
struct Grid {
  F scale, zero;
};

// Evenly spaced values.
struct EvenLevels {
  float top;  // the highest code

  INLINE F level(F scaled, F zero) const { return nearest(min(splat(top) - zero, max(F{} - zero, scaled))); }
  static INLINE F value(F level) { return level; }
};

// kRoundingTable, whose entry 8 + n is n * (2.75 + 0.0195 n^2) rounded. A parabola comes close to the inverse.
struct TableLevels {
  static INLINE F level(F scaled, F) {
    const F x = clamp(scaled, -32, 26);
    return fma(x, fma(abs(x), splat(-0.0038f), splat(0.368f)), splat(kRounder)) - kRounder;
  }
  static INLINE F value(F n) { return fma(n, fma(n * n, splat(0.0195f), splat(2.75f)), splat(kRounder)) - kRounder; }
};

INLINE F reciprocal(F x) { return select(abs(x) > 0.0f, splat(1.0f) / x, F{}); }

// Keeps the grid with the least weighted squared error. An error counts by its weight's magnitude plus the group's
// mean one, which gave a lower KL on SmolLM2 than counting all alike or by the square.
template <class Levels>
struct GridSearch {
  Levels levels;
  const float* weights;
  int columns;
  F mean, best_gain = splat(-1.0f);
  Grid best{};

  // Rounds on `grid`, then refits the scale to those codes by least squares.
  INLINE void attempt(Grid grid) {
    const F inverse = reciprocal(grid.scale);
    F cross{}, norm{};
    for (int i = 0; i < columns; ++i) {
      const F x = load(weights + i * kLanes), value = levels.value(levels.level(x * inverse, grid.zero));
      const F weighted = (abs(x) + mean) * value;
      cross = fma(weighted, x, cross);
      norm = fma(weighted, value, norm);
    }
    const F scale = select(norm > 0.0f, cross / norm, grid.scale), gain = scale * cross;
    const Mask better = gain > best_gain;
    best = {select(better, scale, best.scale), select(better, grid.zero, best.zero)};
    best_gain = select(better, gain, best_gain);
  }
};

template <class Levels>
INLINE Grid choose_grid(const Matrix& m, Levels levels, const float* weights, int columns) {
  F low{}, high{}, total{};
  for (int i = 0; i < columns; ++i) {
    const F x = load(weights + i * kLanes);
    low = min(low, x);
    high = max(high, x);
    total = total + abs(x);
  }
  GridSearch<Levels> search{levels, weights, columns, total / static_cast<float>(columns)};
  const float top = static_cast<float>((1 << m.bits) - 1);
  if (m.small_pairs) {  // the scale is then larger than it need be, and trying more of them wins back the accuracy
    F reach = max(high, F{} - low);
    for (int i = 0; i + 1 < columns; i += 2)
      reach = max(reach, abs(load(weights + i * kLanes) + load(weights + (i + 1) * kLanes)));
    for (int i = 0; i < kPairAttempts; ++i) search.attempt({reach / (127 - kPairStep * i), splat(128.0f)});
    return {search.best.scale + (total - total), search.best.zero};
  }
  // Without a zero point, the scale's sign puts the largest weight on the negative side, which has one code more.
  const F extreme = select(high > F{} - low, high, low);
  for (int i = 0; i < (m.bits == 8 ? 1 : 7); ++i) {
    if (m.offset == Offset::centre) {
      const float reach = m.bits == 8 ? 128 : static_cast<float>(m.centre) * (0.88f + 0.045f * i);
      search.attempt({extreme / -reach, splat((top + 1) / 2)});
    } else {
      const F scale = (high - low) / (top - 0.3f + 0.3f * i);
      search.attempt({scale, clamp(nearest(splat(top / 2) - (high + low) * 0.5f * reciprocal(scale)), 0, top)});
    }
  }
  return {search.best.scale + (total - total), search.best.zero};  // NaN if a weight is not finite
}

template <class Levels>
void round_tile(const Matrix& m, Levels levels, const float* weights, uint8_t* to) {
  for (int first = 0; first < m.columns; first += m.group) {
    const int columns = least(m.group, m.columns - first);
    const Grid grid = choose_grid(m, levels, weights + first * kLanes, columns);
    store_halves(to, grid.scale);
    const F inverse = reciprocal(load_halves(to));
    if (m.offset == Offset::zero_point) {
      uint32_t zeros[kLanes];
      store(zeros, nearest_int(grid.zero));
      store_zero_points(to + m.offsets_at, zeros, m.small_bits);
    }
    to += m.header_bytes;
    for (int column = first; column < first + columns; column += kLanes, to += m.step_bytes) {
      store_step(m, to, [&](int i) INLINED {
        const auto level_of = [&](int at) INLINED {
          return levels.level(load(weights + (column + at) * kLanes) * inverse, grid.zero);
        };
        F level = level_of(i);
        if (m.small_pairs && i % 2) {  // whatever the scale was rounded to
          const F first = level_of(i - 1);
          level = min(splat(128.0f) - first, max(splat(-128.0f) - first, level));
        }
        return nearest_int(level + grid.zero) & ((1u << m.bits) - 1);
      });
    }
  }
}

void pack_rounded(const FloatSource& from, const Matrix& m, int tile, uint32_t* lanes) {
  read_floats(from, m, tile, true, lanes);
  const auto* weights = reinterpret_cast<const float*>(lanes);
  uint8_t* to = m.data + tile * m.tile_bytes;
  if (m.has_table) return round_tile(m, TableLevels{}, weights, to);
  round_tile(m, EvenLevels{static_cast<float>((1 << m.bits) - 1)}, weights, to);
}

}  // namespace
}  // namespace tokenloom
