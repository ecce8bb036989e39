#pragma once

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

  float temperature, repetition_penalty, presence_penalty, frequency_penalty;
  double top_p, min_p;
  int top_k;
  bool top_p_first;
  uint64_t seed;
  int prompt_tokens;  // presence and frequency count only what follows them
  int draws;          // the chosen token and its runners-up
  std::span<const int32_t> bias_ids;
  std::span<const float> bias_values;
  const uint8_t* allowed = nullptr;  // a bit for each token that may be drawn, in whole 32-bit words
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

  // Draws without replacement, and lists the likeliest of what it drew from. False if every token is banned.
  bool draw(const SamplingOptions& options, std::span<const int32_t> history, std::span<int32_t> drawn, Listing from);

  // The model's own log-probability of `token`, and its likeliest tokens.
  float describe(int32_t token, Listing top);

 private:
  struct Ranked {
    double key;
    int32_t id;
    bool operator<(const Ranked& other) const { return key > other.key || (key == other.key && id < other.id); }
  };

  const float* adjust(const SamplingOptions& options, std::span<const int32_t> history);
  void offer(Ranked candidate, size_t capacity);
  void keep_top(const float* logits, int count);
  void rank_kept(const float* logits, size_t count);
  void filter(const SamplingOptions& options, const float* logits, float peak);
  void keep_mass(const float* logits, double mass);
  void race(uint64_t seed, size_t position, std::span<int32_t> drawn);

  const Kernels& kernels_;
  int vocabulary_;
  const float* logits_ = nullptr;
  float peak_ = 0;
  std::vector<float> adjusted_, weights_;
  std::vector<int32_t> counts_;  // all zero between calls
  std::vector<int32_t> kept_;    // the first `kept_count_` are the candidates
  int kept_count_ = 0;
  std::vector<Ranked> ranked_;  // best first once sorted; a heap with the worst on top while it fills
};

}  // namespace tokenloom
