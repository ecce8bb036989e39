#include "outliers.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "matrix.h"

namespace tokenloom {
namespace {

// An outlier is more than so many times the root mean square of the rest. At 12, SmolLM2 and gpt2 have one or two in a
// row. In a narrow row one block is much of the sum, so a quarter of the rest's energy is enough.
float outlier_ratio(int columns) { return std::clamp(std::sqrt(static_cast<float>(columns)) / 2, 4.0f, 12.0f); }

// Outliers whose squares add up to less than this share of the rest's are not worth their time. Rounded with the rest,
// they make its error at most about twice as large.
constexpr float kLeastEnergy = 0.5f;

// Each candidate that is put back raises the bar for the next, so a row with many would keep none. Putting back stops
// before the rest's energy has grown by this factor.
constexpr float kMostGrowth = 4;

}  // namespace

size_t split_scratch_bytes(int columns) { return (sizeof(float) + sizeof(Outlier)) * round_up(columns, kOutlierChunk); }

SplitRow split_outliers(const Kernels& k, const float* row, int columns, uint8_t* scratch) {
  float* const rest = reinterpret_cast<float*>(scratch);
  Outlier* const found = reinterpret_cast<Outlier*>(rest + round_up(columns, kOutlierChunk));
  const float ratio = outlier_ratio(columns), share = ratio / static_cast<float>(columns);
  const int most = most_outliers(columns);

  // Several outliers would hide each other in a mean of squares, so candidates are measured against the mean
  // magnitude, and again as long as they made up much of it.
  int count = 0;
  float energy = 0;
  for (const float* from = row;; from = rest) {
    const float total = k.sum_magnitudes(from, columns);
    if (!std::isfinite(total)) return {row, found, 0};
    float taken = 0;
    const int end = count + k.set_aside(from, columns, share * total, rest, found + count, &energy);
    for (; count < end; ++count) taken += std::abs(found[count].value);
    if (taken <= total / 8 || count >= most) break;
  }

  std::sort(found, found + count, [](const Outlier& a, const Outlier& b) {
    return std::abs(a.value) != std::abs(b.value) ? std::abs(a.value) > std::abs(b.value) : a.column < b.column;
  });
  for (const float most_energy = kMostGrowth * energy; count; --count) {
    const Outlier& least = found[count - 1];
    const float square = least.value * least.value;
    if (count <= most && (square > ratio * share * energy || energy + square > most_energy)) break;
    rest[least.column] = least.value;
    energy += square;
  }
  float theirs = 0;
  for (const Outlier& each : std::span(found, count)) theirs += each.value * each.value;
  return theirs > kLeastEnergy * energy ? SplitRow{rest, found, count} : SplitRow{row, found, 0};
}

}  // namespace tokenloom
