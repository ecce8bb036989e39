// What attention shares over float and integer caches: a span's pages, the keys that a row sees, and its scores.
#pragma once

#include "functions.h"

namespace tokenloom {
namespace {

struct Span {
  const Head& head;
  int first_key;
  uint8_t* const cache = head.cache;
  const int32_t* const pages = head.pages + first_key / kPageTokens;
  const size_t page_bytes = head.page_bytes;

  INLINE uint8_t* page(int index) const { return cache + pages[index] * page_bytes; }
  INLINE int position(int row) const { return head.start + row / head.group; }
  // A row sees the span's keys [begin, end).
  INLINE int begin(int row) const { return most(0, position(row) + 1 - head.window - first_key); }
  INLINE int end(int row) const {
    return least(kSpan, least(position(row) + 1 + head.ahead, head.horizon) - first_key);
  }
};

// The pages of a latent head's scratch, for a copy of the span's keys that is laid out as values are.
INLINE Span scratch_span(const Span& span) {
  static constexpr int32_t kInOrder[kSpan / kPageTokens] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const Head& h = span.head;
  return {h, span.first_key, h.scratch, kInOrder, static_cast<size_t>(h.padded_dim) * kPageTokens * h.element_bytes};
}

template <int T>
INLINE void add_scores(float (&scores)[T][kSpan], const float (&more)[T][kSpan], int keys) {
  for (int t = 0; t < T; ++t) {
    for (int i = 0; i < keys; i += kLanes) store(scores[t] + i, load(scores[t] + i) + load(more[t] + i));
  }
}

// Vectors of keys or values that T rows take at a time: as many as leave their sums in registers.
template <int T>
constexpr int kAttentionVectors = kAttentionSums / T >= 4   ? 4
                                  : kAttentionSums / T >= 2 ? 2
                                                            : 1;

// Replaces the lanes of the vector at `key` that lie outside [begin, end).
INLINE F within(F x, int key, int begin, int end, float otherwise) {
  const F keys = lane_numbers() + static_cast<float>(key);
  x = select(keys < static_cast<float>(begin), splat(otherwise), x);
  return select(keys < static_cast<float>(end), x, splat(otherwise));
}

// Applies the soft cap, biases and mask to the vectors of a row's scores that it sees any of. Returns their peak.
inline float finish_scores(const Span& span, int row, int begin, int end, float* scores) {
  const int first = begin / kLanes * kLanes, last = (end - 1) / kLanes * kLanes;
  if (const float cap = span.head.soft_cap; cap > 0) {
    for (int i = first; i < end; i += kLanes) store(scores + i, tanh(load(scores + i) * (1 / cap)) * cap);
  }
  if (span.head.slopes) {
    const F slope = splat(span.head.slopes[row % span.head.group]);
    const int distance = span.first_key - span.position(row);
    for (int i = first; i < end; i += kLanes)
      store(scores + i, fma(lane_numbers() + static_cast<float>(distance + i), slope, load(scores + i)));
  }
  if (span.head.biases) {
    const float* const biases = span.head.biases + (span.first_key - span.position(row));
    for (int i = first; i < end; i += kLanes) store(scores + i, load(scores + i) + load(biases + i));
  }
  if (first < begin) store(scores + first, within(load(scores + first), first, begin, end, -kInfinity));
  if (end % kLanes) store(scores + last, within(load(scores + last), last, begin, end, -kInfinity));
  F peaks = splat(-kInfinity);
  for (int i = first; i < end; i += kLanes) peaks = max(load(scores + i), peaks);
  return max_of(peaks);
}

}  // namespace
}  // namespace tokenloom
