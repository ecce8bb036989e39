// Attention over one span of cached keys. A lane owns a key while scoring, and a value dimension while mixing.
#pragma once

#include "functions.h"

namespace tokenloom {
namespace {

constexpr float kLargestHalf = 65504;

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

template <size_t Bytes>
struct Cached {
  static constexpr size_t kBytes = Bytes, kVectorBytes = kBytes * kLanes;
  static constexpr bool kScaled = Bytes == 1;

  static INLINE Floats load(const uint8_t* vector, int part) {
    const uint8_t* p = vector + part * kPartLanes * Bytes;
    if constexpr (kScaled) return __builtin_convertvector((Ints)from_signed_bytes(p), Floats);
    return Bytes == 2 ? from_halves(p) : read<Floats>(p);
  }
  static INLINE void save(uint8_t* p, F x, float inverse) {
    if (kScaled) return store_bytes(p, nearest_int(x * inverse));
    Bytes == 2 ? store_halves(p, clamp(x, -kLargestHalf, kLargestHalf)) : store(p, x);
  }
  static INLINE uint8_t* keys(const Head& h, int page) { return h.cache + h.pages[page] * h.page_bytes; }
  static INLINE uint8_t* values(const Head& h, int page) { return keys(h, page) + h.dim * kVectorBytes; }
  static INLINE uint8_t* key_scales(const Head& h, int page) { return values(h, page) + h.padded_dim * kVectorBytes; }
  static INLINE uint8_t* value_scales(const Head& h, int page) {
    return key_scales(h, page) + sizeof(float) * kPageTokens;
  }
};

template <class Function>
INLINE void with_cache(const Head& h, Function f) {
  switch (h.element_bytes) {
    case 1:
      return f.template operator()<Cached<1>>();
    case 2:
      return f.template operator()<Cached<2>>();
    default:
      return f.template operator()<Cached<4>>();
  }
}

// Writes the scale that brings a row within 127, and returns its inverse. NaN or infinity reaches the scale.
float save_scale(const float* row, int dim, uint8_t* to) {
  U magnitudes{};
  for (int i = 0; i < dim; i += kLanes) magnitudes = max(magnitudes, bits_of(abs(load(row + i, dim - i))));
  const float scale = __builtin_bit_cast(float, max_of(magnitudes)) * (1.0f / 127);
  write(to, scale);
  return scale > 0 ? 1 / scale : 0;
}

void remember(const Head& h, int position, const float* key, const float* value) {
  with_cache(h, [&]<class C>() INLINED {
    const int page = position / kPageTokens, slot = position % kPageTokens;
    uint8_t* keys = C::keys(h, page) + slot * C::kBytes;
    uint8_t* values = C::values(h, page) + slot * h.padded_dim * C::kBytes;
    const float key_inverse = C::kScaled ? save_scale(key, h.dim, C::key_scales(h, page) + slot * sizeof(float)) : 1;
    const float value_inverse =
        C::kScaled ? save_scale(value, h.dim, C::value_scales(h, page) + slot * sizeof(float)) : 1;
    for (int i = 0; i < h.dim; i += kLanes) {
      const int count = least(kLanes, h.dim - i);
      C::save(values + i * C::kBytes, load(value + i, count), value_inverse);
      uint8_t rounded[C::kVectorBytes];
      C::save(rounded, load(key + i, count), key_inverse);
      for (int j = 0; j < count; ++j)
        __builtin_memcpy(keys + (i + j) * C::kVectorBytes, rounded + j * C::kBytes, C::kBytes);
    }
  });
}

// Vectors of keys or values that T rows take at a time: as many as leave their sums in registers.
template <int T>
constexpr int kAttentionVectors = kAttentionSums / T >= 4   ? 4
                                  : kAttentionSums / T >= 2 ? 2
                                                            : 1;

// sums[t][r] += the cached vector at `vector(r)` * `factor(t)`. Whichever of the two are fewer wait in registers.
template <class C, int T, int R, class Vector, class Factor>
INLINE void add_products(F (&sums)[T][R], Vector vector, Factor factor) {
  constexpr int N = R * kParts;
  constexpr bool kHoldVectors = N <= T;
  const auto cached = [&](int i) INLINED { return C::load(vector(i / kParts), i % kParts); };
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
template <class C, int T>
INLINE void score(const Head& h, int first_page, int begin, int keys, const float* queries, bool cold,
                  float (&scores)[T][kSpan]) {
  constexpr int R = kAttentionVectors<T>;
  const int pages = (keys + kPageTokens - 1) / kPageTokens, dim = h.dim;
  for (int p = begin / kPageTokens; p < pages; p += R) {
    const uint8_t *page[R], *next[R];
    UNROLL for (int r = 0; r < R; ++r) {
      page[r] = C::keys(h, first_page + least(p + r, pages - 1));
      next[r] = C::keys(h, first_page + least(p + R + r, pages - 1));
    }
    F sums[T][R] = {};
    for (int d = 0; d < dim; ++d) {
      if (cold && d % (64 / C::kVectorBytes) == 0) {
        UNROLL for (int r = 0; r < R; ++r) {
          prefetch(next[r], d * C::kVectorBytes);
          prefetch(page[r], (dim + d) * C::kVectorBytes);
        }
      }
      add_products<C>(
          sums, [&](int r) INLINED { return page[r] + d * C::kVectorBytes; },
          [&](int t) INLINED { return queries[t * dim + d]; });
    }
    UNROLL for (int t = 0; t < T; ++t) {
      UNROLL for (int r = 0; r < R; ++r) {
        if (p + r >= kSpan / kPageTokens) continue;
        if constexpr (C::kScaled)
          sums[t][r] = sums[t][r] * as_float(load_words(page[r] + (dim + h.padded_dim) * C::kVectorBytes));
        store(scores[t] + (p + r) * kPageTokens, sums[t][r]);
      }
    }
  }
}

// Turns one row's scores for keys [begin, end) into weights, and records their peak and total. `distance` is the span's
// first position less the query's.
void soften(float* scores, int begin, int end, float cap, const float* slope, int distance, float* statistics) {
  const int first = begin / kLanes * kLanes, whole = end / kLanes * kLanes;
  for (int i = first; cap > 0 && i < end; i += kLanes) store(scores + i, tanh(load(scores + i) * (1 / cap)) * cap);
  for (int i = first; slope && i < end; i += kLanes) {
    store(scores + i, fma(lane_numbers() + static_cast<float>(distance + i), splat(*slope), load(scores + i)));
  }
  if (first < begin) {
    store(scores + first,
          select(lane_numbers() < static_cast<float>(begin - first), splat(-kInfinity), load(scores + first)));
  }
  if (whole < end) {
    store(scores + whole,
          select(lane_numbers() < static_cast<float>(end - whole), load(scores + whole), splat(-kInfinity)));
  }
  F peaks = splat(-kInfinity), totals{};
  for (int i = first; i < end; i += kLanes) peaks = max(load(scores + i), peaks);
  const float peak = max_of(peaks);
  for (int i = first; i < end; i += kLanes) {
    const F weights = exp(load(scores + i) - peak);
    store(scores + i, weights);
    totals = totals + weights;
  }
  statistics[0] = peak;
  statistics[1] = sum_of(totals);
}

// Adds the weighted values of keys [begin, end) of the span to R vectors of each of T rows, or from key 0 sets them.
template <class C, int R, int T>
INLINE void mix(const Head& h, int first_page, int begin, int end, const float* weights, int column, float* out) {
  const size_t stride = h.padded_dim + kLanes, key_bytes = h.padded_dim * C::kBytes;
  F sums[T][R];
  UNROLL for (int t = 0; t < T; ++t) {
    UNROLL for (int r = 0; r < R; ++r) sums[t][r] = begin ? load(out + t * stride + column + r * kLanes) : F{};
  }
  for (int key = begin; key < end;) {
    const uint8_t* at =
        C::values(h, first_page + key / kPageTokens) + key % kPageTokens * key_bytes + column * C::kBytes;
    for (const int stop = least(end, (key / kPageTokens + 1) * kPageTokens); key < stop; ++key, at += key_bytes) {
      add_products<C>(
          sums, [&](int r) INLINED { return at + r * C::kVectorBytes; },
          [&](int t) INLINED { return weights[t * kSpan + key]; });
    }
  }
  UNROLL for (int t = 0; t < T; ++t) {
    UNROLL for (int r = 0; r < R; ++r) store(out + t * stride + column + r * kLanes, sums[t][r]);
  }
}

template <class C, int T>
__attribute__((noinline)) void mix_rows(const Head& h, int first_page, int begin, int end, const float* weights,
                                        float* out) {
  constexpr int R = kAttentionVectors<T>;
  int column = 0;
  for (; column + R * kLanes <= h.padded_dim; column += R * kLanes)
    mix<C, R, T>(h, first_page, begin, end, weights, column, out);
  for (; R > 1 && column < h.padded_dim; column += kLanes)
    mix<C, 1, T>(h, first_page, begin, end, weights, column, out);
}

template <class C, int T>
__attribute__((noinline)) void attend_rows(const Head& h, int span, int row, bool cold, float* partials) {
  const int first_key = span * kSpan, first_page = first_key / kPageTokens, stride = h.padded_dim + kLanes;
  const auto position = [&](int t) { return h.start + (row + t) / h.group; };
  const auto keys = [&](int t) { return least(kSpan, position(t) + 1 - first_key); };
  const auto oldest = [&](int t) { return most(0, position(t) + 1 - h.window - first_key); };
  alignas(64) float scores[T][kSpan];
  score<C, T>(h, first_page, oldest(0), keys(T - 1), h.queries + static_cast<size_t>(row) * h.dim, cold, scores);
  for (int t = 0; t < T; ++t) {
    soften(scores[t], oldest(t), keys(t), h.soft_cap, h.slopes ? h.slopes + (row + t) % h.group : nullptr,
           first_key - position(t), partials + t * stride + h.padded_dim);
    for (int key = oldest(t) / kPageTokens * kPageTokens; C::kScaled && key < keys(t); key += kPageTokens) {
      store(scores[t] + key,
            load(scores[t] + key) * as_float(load_words(C::value_scales(h, first_page + key / kPageTokens))));
    }
  }
  // All rows share the keys that they all see. No key is ever touched on behalf of a row that does not.
  const int begin = oldest(T - 1), end = most(begin, keys(0));
  for (int t = 0; begin && t < T; ++t) {
    for (int i = 0; i < h.padded_dim; i += kLanes) store(partials + t * stride + i, F{});
    if (oldest(t) < begin)
      mix_rows<C, 1>(h, first_page, oldest(t), least(begin, keys(t)), scores[t], partials + t * stride);
  }
  mix_rows<C, T>(h, first_page, begin, end, &scores[0][0], partials);
  for (int t = 1; t < T; ++t) {
    if (keys(t) > end) mix_rows<C, 1>(h, first_page, end, keys(t), scores[t], partials + t * stride);
  }
}

void attend(const Head& h, int span, int row, int rows, float* partials) {
  for (int i = 0; i < rows; i += kAttentionRows) {
    with_count<kAttentionRows>(rows - i, [&]<int T>() INLINED {
      with_cache(h, [&]<class C>() INLINED {
        attend_rows<C, T>(h, span, row + i, i == 0, partials + i * (h.padded_dim + kLanes));
      });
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
