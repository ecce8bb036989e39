// Qwen4's sparse attention: which runs of keys a token attends to, and a copy of those that the kernels can read.
#pragma once

#include <cmath>
#include <cstring>

#include "program.h"

namespace tokenloom {

// A run is `ratio` keys. It has an index key: the mean of its tokens', normed, and rotated as its first token is. A
// token scores each whole run by the sum over its index queries of max(query . key, 0), and attends to the best
// budget / ratio runs and to its own unfinished one.
//
// For each run a page holds its index key, its first token's angles, and its tokens' own keys, all in float32. So any
// run can be finished again, after a rejected draft or from a shared prefix.
class Indexer {
 public:
  // `pages` is its part of page 0.
  struct Cache {
    uint8_t* pages;
    size_t page_bytes;
  };

  struct Rank {
    float score;
    int32_t run;
  };

  Indexer(const Args& args, int turned)
      : heads_(args.integer("heads", 1, 4096)),
        dim_(args.integer("dim", std::max(turned, 1), kMaxHeadDim)),
        padded_dim_(round_up(dim_, kLanes)),
        turned_(turned),
        ratio_(args.integer("ratio", 2, kPageTokens)),
        budget_(args.integer("budget", ratio_)),
        run_floats_(padded_dim_ + round_up(turned_ + ratio_ * dim_, kLanes)),
        query_norm_(args.record("query_norm"), dim_),
        key_norm_(args.record("key_norm"), dim_) {
    require(kPageTokens % ratio_ == 0 && budget_ % ratio_ == 0, "ratio", "must divide a page and the budget");
  }

  int width() const { return (heads_ + 1) * dim_; }  // of a token's queries and then its key
  int ratio() const { return ratio_; }
  size_t page_bytes() const { return sizeof(float) * run_floats_ * (kPageTokens / ratio_); }
  int first_sparse() const { return budget_ + ratio_ - 1; }  // earlier positions attend to every key
  int most_runs() const { return budget_ / ratio_ + 1; }
  int keys_seen(int position) const { return budget_ + (position + 1) % ratio_; }  // by a later position
  size_t scratch_bytes(int position) const {
    return sizeof(float) * heads_ * padded_dim_ + sizeof(Rank) * ((position + 1) / ratio_);
  }

  void remember(Cache cache, const Sequence& s, int position, const float* row, const float* angles) const {
    float* const own = run_of(cache, s, position / ratio_) + padded_dim_;
    if (turned_ && position % ratio_ == 0) std::copy_n(angles, turned_, own);
    std::copy_n(row + heads_ * dim_, dim_, own + turned_ + position % ratio_ * dim_);
  }

  // Makes a run's index key, if this position ends one. Every token of the step must have been remembered.
  void finish_run(const Kernels& k, Cache cache, const Sequence& s, int position) const {
    if ((position + 1) % ratio_) return;
    float* const key = run_of(cache, s, position / ratio_);
    const float *const angles = key + padded_dim_, *const tokens = angles + turned_;
    std::fill_n(key, padded_dim_, 0.0f);
    for (int token = 0; token < ratio_; ++token) {
      for (int i = 0; i < dim_; ++i) key[i] += tokens[token * dim_ + i] * (1.0f / ratio_);
    }
    turn(k, key_norm_, key, key, angles);
  }

  // Lists `most_runs` runs in rising order. Ties go to the earliest, and a run that is NaN is always chosen.
  void choose(const Kernels& k, Cache cache, const Sequence& s, int position, const float* row, const float* angles,
              float* scratch, int32_t* chosen) const {
    const int whole = (position + 1) / ratio_, kept = budget_ / ratio_;
    std::fill_n(scratch, heads_ * padded_dim_, 0.0f);
    for (int h = 0; h < heads_; ++h) turn(k, query_norm_, row + h * dim_, scratch + h * padded_dim_, angles);
    Rank* const ranks = reinterpret_cast<Rank*>(scratch + heads_ * padded_dim_);
    for (int run = 0; run < whole; ++run) {
      const float* const key = run_of(cache, s, run);
      float score = 0;
      for (int h = 0; h < heads_; ++h) score += std::max(dot(scratch + h * padded_dim_, key), 0.0f);
      ranks[run] = {std::isnan(score) ? INFINITY : score, run};
    }
    std::nth_element(ranks, ranks + kept, ranks + whole,
                     [](Rank a, Rank b) { return a.score > b.score || (a.score == b.score && a.run < b.run); });
    std::transform(ranks, ranks + kept, chosen, [](Rank rank) { return rank.run; });
    std::sort(chosen, chosen + kept);
    chosen[kept] = whole;
  }

  // Copies some runs of a head's cache into the consecutive pages of `to`, each of `head_bytes`. In both of the
  // kernels' layouts, a page is rows in which every token has an equal share, and a run's shares lie together.
  void gather(const Head& from, std::span<const int32_t> runs, uint8_t* to, size_t head_bytes) const {
    struct Section {
      int rows, share;
    };
    const int bytes = from.element_bytes, padded = from.padded_dim, per_page = kPageTokens / ratio_;
    const Section floats[] = {{from.dim, bytes}, {1, padded * bytes}, {0, 0}};
    const Section integers[] = {{padded / 2, 2 * bytes}, {padded / kLanes, kLanes * bytes}, {2, sizeof(float)}};
    if (runs.size() % per_page) std::memset(to + runs.size() / per_page * head_bytes, 0, head_bytes);
    for (size_t i = 0; i < runs.size(); ++i) {
      const uint8_t* source = from.cache + from.pages[runs[i] / per_page] * from.page_bytes;
      uint8_t* target = to + i / per_page * head_bytes;
      for (const auto [rows, share] : bytes == 4 ? floats : integers) {
        const size_t size = share * ratio_, out = i % per_page * size, in = runs[i] % per_page * size;
        for (int row = 0; row < rows; ++row, source += share * kPageTokens, target += share * kPageTokens) {
          size == 16 ? std::memcpy(target + out, source + in, 16) : std::memcpy(target + out, source + in, size);
        }
      }
    }
  }

 private:
  float* run_of(Cache cache, const Sequence& s, int run) const {
    const int per_page = kPageTokens / ratio_;
    return reinterpret_cast<float*>(cache.pages + s.pages[run / per_page] * cache.page_bytes) +
           run % per_page * run_floats_;
  }

  void turn(const Kernels& k, const Normaliser& norm, const float* in, float* out, const float* angles) const {
    norm.apply(k, in, out);
    if (turned_) k.rotate(out, out, turned_, angles, 1);
  }

  // In lanes and then by a fixed tree, so that vectorising it changes no bits.
  float dot(const float* a, const float* b) const {
    float sums[kLanes] = {};
    for (int i = 0; i < padded_dim_; i += kLanes) {
      for (int lane = 0; lane < kLanes; ++lane) sums[lane] += a[i + lane] * b[i + lane];
    }
    for (int half = kLanes / 2; half; half /= 2) {
      for (int lane = 0; lane < half; ++lane) sums[lane] += sums[lane + half];
    }
    return sums[0];
  }

  int heads_, dim_, padded_dim_, turned_, ratio_, budget_, run_floats_;
  Normaliser query_norm_, key_norm_;
};

}  // namespace tokenloom
