#pragma once

#include <memory>
#include <span>
#include <vector>

#include "args.h"
#include "kernels.h"

namespace tokenloom {

// Written in place of a token id.
constexpr int32_t kNoToken = -1;    // fewer candidates than slots
constexpr int32_t kNotFinite = -2;  // the logits hold NaN or +infinity
constexpr int32_t kAllBanned = -3;  // the bias left nothing to choose

struct SamplingOptions {
  SamplingOptions(const Args& args, int vocabulary);

  bool penalised() const { return repetition_penalty != 1 || presence_penalty != 0 || frequency_penalty != 0; }

  float temperature, repetition_penalty, presence_penalty, frequency_penalty;
  double top_p, min_p;
  int top_k;
  uint64_t seed;
  int prompt_tokens;  // presence and frequency count only what follows them
  std::span<const int32_t> bias_ids;
  std::span<const float> bias_values;
  const uint8_t* allowed = nullptr;  // a bit for each token that may be drawn, in whole 32-bit words
};

// What the penalties need of a sequence's first `length` tokens, which then need not be read.
struct Tally {
  Tally() = default;
  Tally(const Args& args, int vocabulary, int most_tokens);

  size_t length = 0;
  std::span<const int32_t> ids, counts;  // each distinct id, and how often it follows the prompt
};

// The tokens before a row.
struct History {
  std::span<const int32_t> tokens;
  Tally tally;
};

// Token ids with their log-probabilities.
struct Listing {
  std::span<int32_t> ids;
  float* logprobs;
};

// Works on one row of logits at a time. It owns scratch for the vocabulary, so nothing here allocates or throws.
class Sampler {
 public:
  Sampler(const Kernels& kernels, int vocabulary);

  // Starts on a row. False if the logits are not finite, in which case nothing else may be called.
  bool open(const float* logits);

  // The row after its mask, bias and penalties.
  const float* adjust(const SamplingOptions& options, const History& history);

  // Draws a token, or gives kAllBanned, and lists the likeliest of what it drew from.
  int32_t draw(const SamplingOptions& options, const History& history, Listing from);

  // The model's own log-probability of `token`, and its likeliest tokens.
  float describe(int32_t token, Listing top);

 private:
  struct Ranked {
    double key;
    int32_t id;
    bool operator<(const Ranked& other) const { return key > other.key || (key == other.key && id < other.id); }
  };

  void offer(Ranked candidate, size_t capacity);
  void sort_by_logit(const float* logits, std::span<int32_t> ids);
  void keep_top(const float* logits, int count, bool ordered = true);
  void split(const float* logits, const auto& bucket, int boundary);
  void keep_count(const float* logits, int count);
  void rank_kept(const float* logits, int count);
  void keep_ranked();
  void filter(const SamplingOptions& options, const float* logits, float peak, bool listed);
  void keep_mass(const float* logits, double mass);
  int32_t race(uint64_t seed, size_t position) const;

  const Kernels& kernels_;
  int vocabulary_;
  const float* logits_ = nullptr;
  float peak_ = 0;
  std::vector<float> adjusted_, weights_;
  std::vector<int32_t> counts_;  // all zero between calls
  std::vector<int32_t> kept_;    // the first `kept_count_` are the candidates. Ties are always in order of id
  int kept_count_ = 0;
  std::vector<int32_t> near_;            // the candidates at the boundary of top-k or top-p
  std::vector<Ranked> ranked_;           // best first once sorted; a heap with the worst on top while it fills
  std::unique_ptr<uint64_t[]> sorting_;  // twice the vocabulary, untouched until many candidates are sorted
};

}  // namespace tokenloom
