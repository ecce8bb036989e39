// Attention over one span of a float32 cache, and the steps before and after it for any cache. A lane owns a key while
// scoring, and a value dimension while mixing. A page holds keys as [dim][kPageTokens], and then values as
// [kPageTokens][padded_dim].
#pragma once

#include "span.h"

namespace tokenloom {
namespace {

void rotate(const float* in, float* out, int dim, const float* angles, float scale) {
  if (!angles) {
    for (int i = 0; i < dim; i += kLanes) store(out + i, load(in + i, dim - i) * scale, dim - i);
    return;
  }
  const int half = dim / 2;
  for (int i = 0; i < half; i += kLanes) {
    const int count = half - i;
    const F a = load(in + i, count), b = load(in + half + i, count);
    const F cosine = load(angles + i, count), sine = load(angles + half + i, count);
    store(out + i, (a * cosine - b * sine) * scale, count);
    store(out + half + i, (b * cosine + a * sine) * scale, count);
  }
}

INLINE float* keys_of(const Span& span, int page) { return reinterpret_cast<float*>(span.page(page)); }
INLINE float* values_of(const Span& span, int page) {
  return keys_of(span, page) + (span.head.keys_only ? 0 : span.head.dim * kPageTokens);
}

void remember(const Head& h, int position, const float* key, const float* value) {
  const int slot = position % kPageTokens;
  const Span span{h, position - slot};
  float *const keys = keys_of(span, 0) + slot, *const values = values_of(span, 0) + slot * h.padded_dim;
  for (int i = 0; i < h.dim; ++i) write(keys + i * kPageTokens, key[i]);
  if (h.keys_only) return;
  for (int i = 0; i < h.dim; i += kLanes) store(values + i, load(value + i, h.dim - i));
}

// sums[t][r] += the cached vector at `vector(r)` * `factor(t)`. Whichever of the two are fewer wait in registers.
template <int T, int R, class Vector, class Factor>
INLINE void add_products(F (&sums)[T][R], Vector vector, Factor factor) {
  constexpr int N = R * kParts;
  constexpr bool kHoldVectors = N <= T;
  const auto cached = [&](int i) INLINED { return read<Floats>(vector(i / kParts) + i % kParts * kPartLanes); };
  const auto spread = [&](int t) INLINED { return factor(t) - Floats{}; };
  constexpr int kHeld = kHoldVectors ? N : T, kPassing = kHoldVectors ? T : N;
  Floats held[kHeld];
  UNROLL for (int a = 0; a < kHeld; ++a) held[a] = kHoldVectors ? cached(a) : spread(a);
  UNROLL for (int b = 0; b < kPassing; ++b) {
    const Floats passing = kHoldVectors ? spread(b) : cached(b);
    UNROLL for (int a = 0; a < kHeld; ++a) {
      const int i = kHoldVectors ? a : b;
      Floats& sum = sums[kHoldVectors ? b : a][i / kParts].part[i % kParts];
      sum = kHoldVectors ? fma(held[a], passing, sum) : fma(passing, held[a], sum);
    }
  }
}

// scores[t][key] for the pages that hold keys [begin, keys) of the span. Up to R pages after them hold nothing
// meaningful.
template <int T>
INLINE void score(const Span& span, int begin, int keys, const float* queries, bool cold, float (&scores)[T][kSpan]) {
  constexpr int R = kAttentionVectors<T>;
  const int pages = (keys + kPageTokens - 1) / kPageTokens, dim = span.head.dim, stride = span.head.padded_dim;
  for (int p = begin / kPageTokens; p < pages; p += R) {
    const float *page[R], *next[R];
    UNROLL for (int r = 0; r < R; ++r) {
      page[r] = keys_of(span, least(p + r, pages - 1));
      next[r] = keys_of(span, least(p + R + r, pages - 1));
    }
    F sums[T][R] = {};
    for (int d = 0; d < dim; ++d) {
      if (cold) {
        UNROLL for (int r = 0; r < R; ++r) {
          prefetch(next[r], d * sizeof(F));
          prefetch(page[r], (dim + d) * sizeof(F));
        }
      }
      add_products(
          sums, [&](int r) INLINED { return page[r] + d * kPageTokens; },
          [&](int t) INLINED { return queries[t * stride + d]; });
    }
    UNROLL for (int t = 0; t < T; ++t) {
      UNROLL for (int r = 0; r < R; ++r) {
        if (p + r < kSpan / kPageTokens) store(scores[t] + (p + r) * kPageTokens, sums[t][r]);
      }
    }
  }
}

// Turns one row's scores into softmax weights, and records their peak and total.
void soften(const Span& span, int row, float* scores, float* statistics) {
  const int begin = span.begin(row), end = span.end(row);
  const float peak = finish_scores(span, row, begin, end, scores);
  F totals{};
  for (int i = begin / kLanes * kLanes; i < end; i += kLanes) {
    const F weights = exp(load(scores + i) - peak);
    store(scores + i, weights);
    totals = totals + weights;
  }
  statistics[0] = peak;
  statistics[1] = sum_of(totals);
}

// Adds the weighted values of keys [begin, end) of the span to R vectors of each of T rows, or from key 0 sets them.
template <int R, int T>
INLINE void mix(const Span& span, int begin, int end, const float* weights, int column, float* out) {
  const size_t dim = span.head.padded_dim, stride = dim + kLanes;
  F sums[T][R];
  UNROLL for (int t = 0; t < T; ++t) {
    UNROLL for (int r = 0; r < R; ++r) sums[t][r] = begin ? load(out + t * stride + column + r * kLanes) : F{};
  }
  for (int key = begin; key < end;) {
    const float* at = values_of(span, key / kPageTokens) + key % kPageTokens * dim + column;
    for (const int stop = least(end, (key / kPageTokens + 1) * kPageTokens); key < stop; ++key, at += dim) {
      add_products(
          sums, [&](int r) INLINED { return at + r * kLanes; },
          [&](int t) INLINED { return weights[t * kSpan + key]; });
    }
  }
  UNROLL for (int t = 0; t < T; ++t) {
    UNROLL for (int r = 0; r < R; ++r) store(out + t * stride + column + r * kLanes, sums[t][r]);
  }
}

template <int T>
__attribute__((noinline)) void mix_rows(const Span& span, int begin, int end, const float* weights, float* out) {
  constexpr int R = kAttentionVectors<T>;
  const int dim = span.head.padded_dim;
  int column = 0;
  for (; column + R * kLanes <= dim; column += R * kLanes) mix<R, T>(span, begin, end, weights, column, out);
  for (; R > 1 && column < dim; column += kLanes) mix<1, T>(span, begin, end, weights, column, out);
}

template <int T>
__attribute__((noinline)) void add_rotary_scores(const Span& rotary, int row, bool cold, float (&scores)[T][kSpan]) {
  const int keys = rotary.end(row + T - 1);
  alignas(64) float more[T][kSpan];
  score<T>(rotary, 0, keys, rotary.head.queries + static_cast<size_t>(row) * rotary.head.padded_dim, cold, more);
  add_scores(scores, more, keys);
}

template <int T>
__attribute__((noinline)) void attend_rows(const Span& span, const Span& values, int row, bool cold, float* partials) {
  const int dim = span.head.padded_dim, stride = dim + kLanes;
  const auto keys = [&](int t) { return span.end(row + t); };
  const auto oldest = [&](int t) { return span.begin(row + t); };
  alignas(64) float scores[T][kSpan];
  score<T>(span, oldest(0), keys(T - 1), span.head.queries + static_cast<size_t>(row) * dim, cold, scores);
  if (span.head.rotary) add_rotary_scores<T>({*span.head.rotary, span.first_key}, row, cold, scores);
  for (int t = 0; t < T; ++t) soften(span, row + t, scores[t], partials + t * stride + dim);
  // All rows share the keys that they all see. No key is ever touched on behalf of a row that does not.
  const int begin = oldest(T - 1), end = most(begin, keys(0));
  for (int t = 0; begin && t < T; ++t) {
    for (int i = 0; i < dim; i += kLanes) store(partials + t * stride + i, F{});
    if (oldest(t) < begin) mix_rows<1>(values, oldest(t), least(begin, keys(t)), scores[t], partials + t * stride);
  }
  mix_rows<T>(values, begin, end, &scores[0][0], partials);
  for (int t = 1; t < T; ++t) {
    if (keys(t) > end) mix_rows<1>(values, end, keys(t), scores[t], partials + t * stride);
  }
}

void copy_as_values(const Span& span, const Span& values, int keys) {
  const int dim = span.head.dim, padded_dim = span.head.padded_dim;
  for (int key = 0; key < keys; ++key) {
    const float* from = keys_of(span, key / kPageTokens) + key % kPageTokens;
    float* to = values_of(values, key / kPageTokens) + key % kPageTokens * padded_dim;
    store(to + padded_dim - kLanes, F{});
    for (int i = 0; i < dim; ++i) to[i] = read<float>(from + i * kPageTokens);
  }
}

void attend(const Head& h, int index, int row, int rows, float* partials) {
  const Span span{h, index * kSpan}, values = h.rotary ? scratch_span(span) : span;
  if (h.rotary) copy_as_values(span, values, span.end(row + rows - 1));
  for (int i = 0; i < rows; i += kAttentionRows) {
    with_count<kAttentionRows>(rows - i, [&]<int T>() INLINED {
      attend_rows<T>(span, values, row + i, i == 0, partials + i * (h.padded_dim + kLanes));
    });
  }
}

void merge(float* into, const float* from, int padded_dim) {
  const float ours = into[padded_dim], theirs = from[padded_dim], peak = ours > theirs ? ours : theirs;
  const F keep = exp(splat(ours - peak)), take = exp(splat(theirs - peak));
  for (int i = 0; i < padded_dim; i += kLanes) store(into + i, fma(load(from + i), take, load(into + i) * keep));
  into[padded_dim] = peak;
  into[padded_dim + 1] = into[padded_dim + 1] * keep.part[0][0] + from[padded_dim + 1] * take.part[0][0];
}

void conclude(const float* partial, float* out, int dim, int padded_dim, const float* sink) {
  const float sunk = sink ? exp(splat(*sink - partial[padded_dim])).part[0][0] : 0;
  const float inverse = 1 / (partial[padded_dim + 1] + sunk);
  for (int i = 0; i < dim; i += kLanes) store(out + i, load(partial + i) * inverse, dim - i);
}

}  // namespace
}  // namespace tokenloom
