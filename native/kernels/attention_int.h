// Attention over one span of a cache of 16-bit or 8-bit integers. Queries and softmax weights are rounded to 16 bits,
// so both products are exact integer sums. A lane owns a key while scoring, and a value dimension while mixing.
//
// A page holds, in vectors whose lanes are pairs of integers:
//   keys     [padded_dim / 2]                         a lane is a key, and a pair is two neighbouring dimensions
//   values   [padded_dim / kLanes][kPageTokens / 2]   a lane is a dimension, and a pair is two neighbouring keys
// and then a float32 scale for each key and for each value. Slots that a row does not see get a weight of zero.
// The parts of a latent head have only the keys and their scales.
#pragma once

#include "span.h"

namespace tokenloom {
namespace {

constexpr float kLargestShort = 16383;  // so that two can be added
// Sums stay within 31 bits, even after rounding: a score by its factors' lengths, and a mix by its weights' total.
constexpr float kLongestVector = 46000, kLargestTotal = 130000;

template <class Element>
struct Pairs {
  static constexpr size_t kVectorBytes = 2 * sizeof(Element) * kLanes;
  static constexpr float kLargest = sizeof(Element) == 1 ? 127 : kLargestShort;
  using Type = Element;

  static INLINE Shorts load(const uint8_t* vector, int part) {
    const uint8_t* p = vector + part * kVectorBytes / kParts;
    if constexpr (sizeof(Element) == 1) return shorts_from_bytes(p);
    return read<Shorts>(p);
  }
  static INLINE size_t values_at(const Head& h) { return h.keys_only ? 0 : h.padded_dim / 2 * kVectorBytes; }
  static INLINE size_t key_scales_at(const Head& h) { return values_at(h) + h.padded_dim / 2 * kVectorBytes; }
  static INLINE size_t value_scales_at(const Head& h) {
    return key_scales_at(h) + (h.keys_only ? 0 : sizeof(float) * kPageTokens);
  }
};

template <class Function>
INLINE void with_pairs(const Head& h, Function f) {
  h.element_bytes == 1 ? f.template operator()<Pairs<int8_t>>() : f.template operator()<Pairs<int16_t>>();
}

// Calls `use(i, shorts)` for each vector of a rounded row, and returns its scale, or NaN if the row is not finite.
template <class Use>
INLINE float round_row(const float* row, int dim, float largest, float longest, Use use) {
  U magnitudes{};
  for (int i = 0; i < dim; i += kLanes) magnitudes = max(magnitudes, bits_of(abs(load(row + i, dim - i))));
  float scale = __builtin_bit_cast(float, max_of(magnitudes)) * (1 / largest), inverse = inverse_of(scale);
  if (largest * largest * static_cast<float>(dim) > longest * longest) {
    F squares{};
    for (int i = 0; i < dim; i += kLanes) {
      const F x = load(row + i, dim - i) * inverse;
      squares = fma(x, x, squares);
    }
    if (const float length = __builtin_sqrtf(sum_of(squares)); length > longest)
      inverse = inverse_of(scale *= length / longest);
  }
  for (int i = 0; i < dim; i += kLanes) {
    int16_t shorts[kLanes];
    store_shorts(shorts, nearest_int(min(max(load(row + i, dim - i) * inverse, bound(-largest)), bound(largest))));
    use(i, shorts);
  }
  return scale + (scale - scale);
}

// In place: padded_dim shorts, and then the scale.
inline void round_query(const Head& h, float* query) {
  const float scale = round_row(query, h.dim, kLargestShort, kLongestVector, [&](int i, const int16_t* shorts) INLINED {
    __builtin_memcpy(query + i / 2, shorts, sizeof(int16_t) * kLanes);
  });
  query[h.padded_dim / 2] = scale;
}

inline void remember_int(const Head& h, int position, const float* key, const float* value) {
  with_pairs(h, [&]<class C>() INLINED {
    using Element = typename C::Type;
    const int slot = position % kPageTokens;
    uint8_t* const page = Span{h, position - slot}.page(0);
    Element* const keys = reinterpret_cast<Element*>(page) + 2 * slot;
    Element* const values = reinterpret_cast<Element*>(page + C::values_at(h)) + slot / 2 * 2 * kLanes + slot % 2;
    write(page + C::key_scales_at(h) + sizeof(float) * slot,
          round_row(key, h.dim, C::kLargest, kLongestVector, [&](int i, const int16_t* shorts) INLINED {
            UNROLL for (int j = 0; j < kLanes; j += 2) {
              const Element pair[2] = {static_cast<Element>(shorts[j]), static_cast<Element>(shorts[j + 1])};
              __builtin_memcpy(keys + (i + j) * kPageTokens, pair, sizeof pair);
            }
          }));
    if (h.keys_only) return;
    write(page + C::value_scales_at(h) + sizeof(float) * slot,
          round_row(value, h.dim, C::kLargest, kInfinity, [&](int i, const int16_t* shorts) INLINED {
            UNROLL for (int j = 0; j < kLanes; ++j)
                write(values + i * kPageTokens + 2 * j, static_cast<Element>(shorts[j]));
          }));
  });
}

// The plain way to add products. `vectors(r)` is two cached vectors, and `factors(t)` the two pairs that they meet.
template <class C>
struct PlainProducts {
  using Cache = C;

  template <int T, int R, class Vectors, class Factors>
  static INLINE void add(U (&sums)[T][R], Vectors vectors, Factors factors) {
    UNROLL for (int half = 0; half < 2; ++half) {
      UNROLL for (int r = 0; r < R; ++r) {
        Shorts cached[kParts];
        UNROLL for (int p = 0; p < kParts; ++p) cached[p] = C::load(vectors(r) + half * C::kVectorBytes, p);
        UNROLL for (int t = 0; t < T; ++t) {
          UNROLL for (int p = 0; p < kParts; ++p) sums[t][r].part[p] =
              dot_shorts(sums[t][r].part[p], cached[p], factors(t) + 2 * half);
        }
      }
    }
  }

  // What the sums start from: a part for the row, and one for the vector.
  static INLINE uint32_t row_seed(const int16_t*, int, int) { return 0; }
  INLINE U key_seed(int) const { return U{}; }
  INLINE U value_seed(int) const { return U{}; }
  INLINE void cover(const Span&, int, int) {}
};

#if defined(TOKENLOOM_SHORT_OPERANDS)
// Winograd's inner product, as in panels.h. The cache's own terms are worked out once for all the rows of a call.
// Unseen slots cancel only if they are within kLargestShort, so a page may hold nothing but zeros and rounded rows.
template <class C>
struct HalvedProducts {
  using Cache = C;
  static constexpr int kRows = 4;

  template <int T, class Vectors, class Factors>
  static INLINE void add(U (&sums)[T][1], Vectors vectors, Factors factors) {
    // A row that is NaN has weights of any size.
    Wrapping cached[2][kParts];
    UNROLL for (int i = 0; i < 2 * kParts; ++i) cached[i / kParts][i % kParts] =
        pinned((Wrapping)C::load(vectors(0), i));
    UNROLL for (int t = 0; t < T; ++t) {
      const Wrapping low = (Wrapping)(Words{} + read<uint32_t>(factors(t))),
                     high = (Wrapping)(Words{} + read<uint32_t>(factors(t) + 2));
      UNROLL for (int p = 0; p < kParts; ++p) {
        Words& sum = sums[t][0].part[p];
        sum = pinned(sum + multiply_shorts((Shorts)(cached[0][p] + high), (Shorts)(cached[1][p] + low)));
      }
    }
  }

  static INLINE uint32_t row_seed(const int16_t* row, int begin, int end) {
    typedef uint64_t Quads __attribute__((vector_size(TOKENLOOM_PART_BYTES)));
    U seed{};
    for (int i = begin; i < end; i += kLanes)
      seed.part[0] -= multiply_shorts(read<Shorts>(row + i), (Shorts)(read<Quads>(row + i) >> 32));
    return sum_of(seed);
  }
  INLINE U key_seed(int page) const { return key_seeds_[page]; }
  INLINE U value_seed(int column) const { return value_seeds_[column / kLanes]; }

  // Moves on to pages [begin, end). Neither ever goes back.
  void cover(const Span& span, int begin, int end) {
    const Head& h = span.head;
    const auto each_value_term = [&](int page, auto use) INLINED {
      const uint8_t* values = span.page(page) + C::values_at(h);
      for (int i = 0; i < h.padded_dim / kLanes; ++i)
        use(value_seeds_[i], term(values + i * kPageTokens / 2 * C::kVectorBytes, kPageTokens / 2));
    };
    if (begin >= end_) {
      for (int i = 0; i < h.padded_dim / kLanes; ++i) value_seeds_[i] = U{};
      begin_ = end_ = begin;
    }
    for (; begin_ < begin; ++begin_) each_value_term(begin_, [](U& seed, U term) INLINED { seed = seed + term; });
    for (; end_ < end; ++end_) {
      key_seeds_[end_] = U{} - term(span.page(end_), h.padded_dim / 2);
      each_value_term(end_, [](U& seed, U term) INLINED { seed = seed - term; });
    }
  }

 private:
  static INLINE U term(const uint8_t* vectors, int count) {
    U sum{};
    for (int i = 0; i < count; i += 2, vectors += 2 * C::kVectorBytes) {
      UNROLL for (int p = 0; p < kParts; ++p) sum.part[p] +=
          multiply_shorts(C::load(vectors, p), C::load(vectors + C::kVectorBytes, p));
    }
    return sum;
  }

  U key_seeds_[kSpan / kPageTokens], value_seeds_[kMaxHeadDim / kLanes];
  int begin_ = 0, end_ = 0;
};
#endif

// The scores of T rows for pages [begin, end). If the pages are `cold`, their values are fetched meanwhile.
template <class Way, int T>
__attribute__((noinline)) void score_int(const Way& way, const Span& span, int row, int begin, int end, bool cold,
                                         float (&scores)[T][kSpan]) {
  using C = typename Way::Cache;
  constexpr int R = kAttentionVectors<T>;
  const Head& h = span.head;
  const size_t dim = h.padded_dim, values_at = C::values_at(h), scales_at = C::key_scales_at(h);
  const float* const queries = h.queries + row * dim;
  const auto query = [&](int t) INLINED { return reinterpret_cast<const int16_t*>(queries + t * dim); };
  uint32_t seeds[T];
  UNROLL for (int t = 0; t < T; ++t) seeds[t] = Way::row_seed(query(t), 0, dim);
  for (int p = begin; p < end; p += R) {
    const uint8_t *page[R], *next[R];
    U sums[T][R];
    UNROLL for (int r = 0; r < R; ++r) {
      page[r] = span.page(least(p + r, end - 1));
      next[r] = span.page(least(p + R + r, end - 1));
      UNROLL for (int t = 0; t < T; ++t) sums[t][r] = way.key_seed(least(p + r, end - 1)) + seeds[t];
    }
    for (size_t d = 0, at = 0; d < dim; d += 8, at += 4 * C::kVectorBytes) {
      if (cold) {
        UNROLL for (int i = 0; i < R * 4 * static_cast<int>(C::kVectorBytes) / 64; ++i) {
          prefetch(next[i % R], at + i / R * 64);
          prefetch(page[i % R], values_at + at + i / R * 64);
        }
      }
      UNROLL for (int i = 0; i < 2; ++i) {
        Way::add(
            sums, [&](int r) INLINED { return page[r] + at + 2 * i * C::kVectorBytes; },
            [&](int t) INLINED { return query(t) + d + 4 * i; });
      }
    }
    UNROLL for (int r = 0; r < R; ++r) {
      if (p + r >= end) break;
      if (cold) prefetch(next[r], scales_at), prefetch(page[r], scales_at + 64);
      const F scales = as_float(load_words(page[r] + scales_at));
      UNROLL for (int t = 0; t < T; ++t)
          store(scores[t] + (p + r) * kPageTokens, to_float(sums[t][r]) * (scales * queries[t * dim + dim / 2]));
    }
  }
}

// exp(x) for x up to 0, no less than exp(-87). Its error of 1 part in 10,000 is like that of the rounding that follows.
// N vectors go stage by stage, since one alone would wait on its own results.
template <int N>
INLINE void rough_exp(F (&x)[N]) {
  const F log2e = splat(0x1.715476p0f), rounder = splat(kRounder + 127);
  F shifted[N], r[N];
  UNROLL for (int i = 0; i < N; ++i) x[i] = max(bound(-87), x[i]);
  UNROLL for (int i = 0; i < N; ++i) shifted[i] = fma(x[i], log2e, rounder);
  UNROLL for (int i = 0; i < N; ++i) r[i] = fma(x[i], log2e, rounder - shifted[i]);
  UNROLL for (int i = 0; i < N; ++i) x[i] = fma(r[i], splat(0.05500893f), splat(0.242211f));
  UNROLL for (int i = 0; i < N; ++i) x[i] = fma(x[i], r[i], splat(0.6932829f));
  UNROLL for (int i = 0; i < N; ++i) x[i] = fma(x[i], r[i], splat(1.0f));
  UNROLL for (int i = 0; i < N; ++i) x[i] = x[i] * as_float(bits_of(shifted[i]) << 23);
}

// Turns a row's scores into softmax weights times the values' scales, rounded, and records their peak and total.
// Returns the weights' scale.
inline float weigh_values(const Span span, int row, size_t scales_at, float* scores, int16_t* weights,
                          float* statistics) {
  const int begin = span.begin(row), end = span.end(row), first = begin / kLanes * kLanes;
  const float peak = finish_scores(span, row, begin, end, scores);
  F totals{}, masses{}, tops{};
  const auto exponentiate = [&]<int N>(int at) INLINED {
    F x[N];
    UNROLL for (int n = 0; n < N; ++n) x[n] = load(scores + at + n * kLanes) - peak;
    rough_exp(x);
    UNROLL for (int n = 0; n < N; ++n) store(scores + at + n * kLanes, x[n]);
  };
  int at = first;
  for (; at + kLanes < end; at += 2 * kLanes) exponentiate.template operator()<2>(at);
  if (at < end) exponentiate.template operator()<1>(at);
  for (int i = first; i < end; i += kLanes) {
    const F weight = load(scores + i);
    F scaled = weight * as_float(load_words(span.page(i / kPageTokens) + scales_at));
    if (__builtin_expect(i < begin || i + kLanes > end, 0)) scaled = within(scaled, i, begin, end, 0);
    store(scores + i, scaled);
    totals = totals + weight;
    masses = masses + scaled;
    tops = max(scaled, tops);
  }
  statistics[0] = peak;
  statistics[1] = sum_of(totals);
  const float by_top = max_of(tops) * (1 / kLargestShort), by_mass = sum_of(masses) * (1 / kLargestTotal);
  const float scale = by_top > by_mass ? by_top : by_mass;  // NaN if the mass is
  const F inverse = splat(inverse_of(scale));
  for (int i = first; i < end; i += kLanes)
    store_shorts(weights + i, bits_of(fma(load(scores + i), inverse, splat(kRounder))) - kRounderBits);
  return scale;
}

template <int T>
struct Weights {
  alignas(64) int16_t of[T][kSpan];
  float scales[T];
  uint32_t seeds[T];
};

// Sets R vectors of each of T partial results to the weighted values of pages [begin, end).
template <int R, class Way, int T>
__attribute__((noinline)) void mix_int(const Way& way, const Span& span, int begin, int end, const Weights<T>& weights,
                                       int column, float* out) {
  using C = typename Way::Cache;
  constexpr size_t kColumnBytes = kPageTokens / 2 * C::kVectorBytes;
  const size_t values_at = C::values_at(span.head) + column / kLanes * kColumnBytes;
  U sums[T][R];
  UNROLL for (int i = 0; i < T * R; ++i) sums[i / R][i % R] =
      way.value_seed(column + i % R * kLanes) + weights.seeds[i / R];
  for (int p = begin; p < end; ++p) {
    const uint8_t* const values = span.page(p) + values_at;
    UNROLL for (int key = 0; key < kPageTokens; key += 4) {
      Way::add(
          sums, [&](int r) INLINED { return values + r * kColumnBytes + key / 2 * C::kVectorBytes; },
          [&](int t) INLINED { return weights.of[t] + p * kPageTokens + key; });
    }
  }
  const size_t stride = span.head.padded_dim + kLanes;
  UNROLL for (int t = 0; t < T; ++t) {
    UNROLL for (int r = 0; r < R; ++r)
        store(out + t * stride + column + r * kLanes, to_float(sums[t][r]) * weights.scales[t]);
  }
}

template <class Way, int T>
INLINE void weigh_rows(const Span& span, int row, int begin, int end, float (&scores)[T][kSpan], Weights<T>& weights,
                       float* partials) {
  const Head& h = span.head;
  for (int t = 0; t < T; ++t) {
    // The rows are neighbours, so only the outer pages can be unseen by some.
    store_shorts(weights.of[t] + begin * kPageTokens, U{});
    store_shorts(weights.of[t] + (end - 1) * kPageTokens, U{});
    weights.scales[t] = weigh_values(span, row + t, Way::Cache::value_scales_at(h), scores[t], weights.of[t],
                                     partials + t * (h.padded_dim + kLanes) + h.padded_dim);
    weights.seeds[t] = Way::row_seed(weights.of[t], begin * kPageTokens, end * kPageTokens);
  }
}

template <class Way, int T>
INLINE void mix_rows_int(const Way& way, const Span& span, int begin, int end, const Weights<T>& weights,
                         float* partials) {
  constexpr int R = kAttentionVectors<T>;
  const Head& h = span.head;
  int column = 0;
  for (; column + R * kLanes <= h.padded_dim; column += R * kLanes)
    mix_int<R>(way, span, begin, end, weights, column, partials);
  for (; R > 1 && column < h.padded_dim; column += kLanes) mix_int<1>(way, span, begin, end, weights, column, partials);
}

INLINE int pages_seen(const Span& span, int row) { return (span.end(row) + kPageTokens - 1) / kPageTokens; }

template <int T, class Way>
__attribute__((noinline)) void attend_rows_int(Way& way, const Span& span, int row, bool cold, float* partials) {
  const int begin = span.begin(row) / kPageTokens, end = pages_seen(span, row + T - 1);
  alignas(64) float scores[T][kSpan];
  Weights<T> weights;
  way.cover(span, begin, end);
  score_int<Way, T>(way, span, row, begin, end, cold, scores);
  weigh_rows<Way>(span, row, begin, end, scores, weights, partials);
  mix_rows_int(way, span, begin, end, weights, partials);
}

// Four keys' pairs from each of two vectors become two pairs of keys, with four dimensions each.
template <class C>
void copy_as_values_int(const Span& span, const Span& values, int pages) {
  using Element = typename C::Type;
  typedef Element Eight __attribute__((vector_size(8 * sizeof(Element))));
  for (int page = 0; page < pages; ++page) {
    const uint8_t *const keys = span.page(page), *const next = span.page(least(page + 1, pages - 1));
    for (int d = 0, dim = span.head.padded_dim; d < dim; d += 4) {
      const size_t at = d / 2 * C::kVectorBytes;
      uint8_t* const to =
          values.page(page) + d / kLanes * (kPageTokens / 2) * C::kVectorBytes + d % kLanes / 4 * sizeof(Eight);
      UNROLL for (size_t line = 0; line < 2 * C::kVectorBytes; line += 64) prefetch(next, at + line);
      UNROLL for (int i = 0; i < 4; ++i) {
        const uint8_t* const from = keys + at + i * sizeof(Eight);
        const Eight a = read<Eight>(from), b = read<Eight>(from + C::kVectorBytes);
        write(to + 2 * i * C::kVectorBytes, __builtin_shufflevector(a, b, 0, 2, 1, 3, 8, 10, 9, 11));
        write(to + (2 * i + 1) * C::kVectorBytes, __builtin_shufflevector(a, b, 4, 6, 5, 7, 12, 14, 13, 15));
      }
    }
  }
}

// Takes as many runs of T rows as there are, up to a limit, and returns how many rows that was. All are scored before
// any is mixed, since a span's keys and their copy would not fit in L2 together.
template <int T, class Way>
__attribute__((noinline)) int attend_latent_rows(const Span& span, int row, int rows, float* partials) {
  constexpr int kRuns = 12;
  const Span rotary{*span.head.rotary, span.first_key}, values = scratch_span(span);
  const size_t stride = span.head.padded_dim + kLanes;
  const int taken = least(rows / T, kRuns) * T;
  Weights<T> weights[kRuns];
  Way ways[3];
  for (int i = 0; i < taken; i += T) {
    const int end = pages_seen(span, row + i + T - 1);
    alignas(64) float scores[T][kSpan], more[T][kSpan];
    ways[0].cover(span, 0, end);
    ways[1].cover(rotary, 0, end);
    score_int<Way, T>(ways[0], span, row + i, 0, end, false, scores);
    score_int<Way, T>(ways[1], rotary, row + i, 0, end, false, more);
    add_scores(scores, more, end * kPageTokens);
    weigh_rows<Way>(span, row + i, 0, end, scores, weights[i / T], partials + i * stride);
  }
  for (int i = 0; i < taken; i += T) {
    const int end = pages_seen(span, row + i + T - 1);
    ways[2].cover(values, 0, end);
    mix_rows_int(ways[2], values, 0, end, weights[i / T], partials + i * stride);
  }
  return taken;
}

template <class C>
void attend_latent(const Span& span, int row, int rows, float* partials) {
  const size_t stride = span.head.padded_dim + kLanes;
  copy_as_values_int<C>(span, scratch_span(span), pages_seen(span, row + rows - 1));
  int i = 0;
#if defined(TOKENLOOM_SHORT_OPERANDS)
  for (constexpr int T = HalvedProducts<C>::kRows; rows - i >= 2 * T;)
    i += attend_latent_rows<T, HalvedProducts<C>>(span, row + i, rows - i, partials + i * stride);
#endif
  while (i < rows) {
    with_count<kAttentionRows>(rows - i, [&]<int T>() INLINED {
      i += attend_latent_rows<T, PlainProducts<C>>(span, row + i, rows - i, partials + i * stride);
    });
  }
}

inline void attend_int(const Head& h, int index, int row, int rows, float* partials) {
  static_assert(kAttentionRows <= kPageTokens);
  const Span span{h, index * kSpan};
  const size_t stride = h.padded_dim + kLanes;
  with_pairs(h, [&]<class C>() INLINED {
    if (h.rotary) return attend_latent<C>(span, row, rows, partials);
    int i = 0;
#if defined(TOKENLOOM_SHORT_OPERANDS)
    if (constexpr int T = HalvedProducts<C>::kRows; rows >= 2 * T) {
      for (HalvedProducts<C> way; i + T <= rows; i += T)
        attend_rows_int<T>(way, span, row + i, false, partials + i * stride);
    }
#endif
    for (PlainProducts<C> way; i < rows; i += kAttentionRows) {
      with_count<kAttentionRows>(
          rows - i, [&]<int T>() INLINED { attend_rows_int<T>(way, span, row + i, i == 0, partials + i * stride); });
    }
  });
}

}  // namespace
}  // namespace tokenloom
