#include "sampler.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "scalar_math.h"

namespace tokenloom {
namespace {

// Probabilities that add up to exactly top_p on paper must not fall short of it by a rounding error.
constexpr double kMassSlack = 1e-6;
constexpr float kGreedyBelow = 1e-30f;

// The finaliser of SplitMix64.
uint64_t mix(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

constexpr uint64_t kGolden = 0x9e3779b97f4a7c15;

constexpr float kLargest = std::numeric_limits<float>::max(), kLeast = std::numeric_limits<float>::min();

float finite(float x) { return std::clamp(x, -kLargest, kLargest); }

// A grammar allows nearly everything or nearly nothing, so most words need no look at their bits.
void ban_others(const uint8_t* allowed, std::span<float> logits) {
  for (size_t first = 0; first < logits.size(); first += 32) {
    uint32_t word;
    std::memcpy(&word, allowed + first / 8, sizeof word);
    const auto run = logits.subspan(first, std::min<size_t>(32, logits.size() - first));
    if (!word) {
      std::fill(run.begin(), run.end(), -INFINITY);
      continue;
    }
    for (uint32_t banned = ~word; banned; banned &= banned - 1) {
      if (const size_t bit = std::countr_zero(banned); bit < run.size()) run[bit] = -INFINITY;
    }
  }
}

}  // namespace

SamplingOptions::SamplingOptions(const Args& args, int vocabulary)
    : temperature(static_cast<float>(args.real("temperature", 0, 1e30))),
      repetition_penalty(static_cast<float>(args.real("repetition_penalty", 1e-30, 1e30))),
      presence_penalty(static_cast<float>(args.real("presence_penalty", -1e30, 1e30))),
      frequency_penalty(static_cast<float>(args.real("frequency_penalty", -1e30, 1e30))),
      top_p(args.real("top_p", 0, 1)),
      min_p(args.real("min_p", 0, 1)),
      top_k(args.integer("top_k", 0, vocabulary)),
      top_p_first(args.flag("top_p_first")),
      seed(static_cast<uint64_t>(args.integer64("seed"))),
      prompt_tokens(args.integer("prompt_tokens", 0)),
      draws(args.integer("draws", 1, vocabulary)) {
  if (!args.has("bias_ids")) return;
  bias_ids = args.array<const int32_t>("bias_ids");
  bias_values = args.array<const float>("bias_values", bias_ids.size());
  for (int32_t id : bias_ids) require(id >= 0 && id < vocabulary, "bias_ids", "outside the vocabulary");
  for (float value : bias_values) require(value <= kLargest, "bias_values", "NaN or +infinity");
}

Sampler::Sampler(const Kernels& kernels, int vocabulary)
    : kernels_(kernels),
      vocabulary_(vocabulary),
      adjusted_(vocabulary),
      weights_(vocabulary),
      counts_(vocabulary),
      kept_(vocabulary) {
  ranked_.reserve(vocabulary);
}

bool Sampler::open(const float* logits) {
  logits_ = logits;
  peak_ = kernels_.peak(logits, vocabulary_);
  return std::isfinite(peak_);
}

const float* Sampler::adjust(const SamplingOptions& o, std::span<const int32_t> history) {
  const bool penalised = o.repetition_penalty != 1 || o.presence_penalty != 0 || o.frequency_penalty != 0;
  if (!penalised && o.bias_ids.empty() && !o.allowed) return logits_;
  std::copy_n(logits_, vocabulary_, adjusted_.begin());
  if (o.allowed) ban_others(o.allowed, adjusted_);
  for (size_t i = 0; i < o.bias_ids.size(); ++i) {
    float& x = adjusted_[o.bias_ids[i]];
    x = x == -INFINITY || o.bias_values[i] == -INFINITY ? -INFINITY : finite(x + o.bias_values[i]);
  }
  if (!penalised) return adjusted_.data();

  // Bit 0 marks a token as seen; the rest counts how often it was generated.
  for (size_t i = 0; i < history.size(); ++i) {
    counts_[history[i]] = (counts_[history[i]] | 1) + (i < static_cast<size_t>(o.prompt_tokens) ? 0 : 2);
  }
  for (int32_t id : history) {
    const int32_t count = std::exchange(counts_[id], 0);
    float& x = adjusted_[id];
    if (!count || x == -INFINITY) continue;
    x = finite(x > 0 ? x / o.repetition_penalty : x * o.repetition_penalty);
    if (count > 1) x = finite(x - (o.presence_penalty + o.frequency_penalty * static_cast<float>(count / 2)));
  }
  return adjusted_.data();
}

void Sampler::offer(Ranked candidate, size_t capacity) {
  if (ranked_.size() == capacity) {
    if (!(candidate < ranked_.front())) return;
    std::pop_heap(ranked_.begin(), ranked_.end());
    ranked_.pop_back();
  }
  ranked_.push_back(candidate);
  std::push_heap(ranked_.begin(), ranked_.end());
}

// Keeps the `count` highest of the whole vocabulary, best first.
void Sampler::keep_top(const float* logits, int count) {
  constexpr int kStretch = 512;
  ranked_.clear();
  for (int begin = 0; begin < vocabulary_; begin += kStretch) {
    const float floor = std::ssize(ranked_) == count ? static_cast<float>(ranked_.front().key) : -INFINITY;
    const int found = kernels_.collect(logits, begin, std::min(begin + kStretch, vocabulary_), floor, kept_.data());
    for (int i = 0; i < found; ++i) offer({logits[kept_[i]], kept_[i]}, count);
  }
  std::sort_heap(ranked_.begin(), ranked_.end());
  kept_count_ = 0;
  for (const Ranked& r : ranked_) kept_[kept_count_++] = r.id;
}

// Leaves the `count` highest of the candidates in `ranked_`, best first.
void Sampler::rank_kept(const float* logits, size_t count) {
  ranked_.clear();
  for (int i = 0; i < kept_count_; ++i) offer({logits[kept_[i]], kept_[i]}, count);
  std::sort_heap(ranked_.begin(), ranked_.end());
}

// Keeps the fewest likeliest candidates that weigh `mass`. A histogram over the weights' leading bits finds the
// boundary, so that only the candidates near it are sorted.
void Sampler::keep_mass(const float* logits, double mass) {
  constexpr int kBuckets = 512;
  const auto bucket = [&](int32_t id) {
    return std::clamp((0x3f800000 - std::bit_cast<int32_t>(weights_[id])) >> 19, 0, kBuckets - 1);
  };
  std::array<double, kBuckets> histogram{};
  for (int i = 0; i < kept_count_; ++i) histogram[bucket(kept_[i])] += weights_[kept_[i]];
  int boundary = 0;
  double sum = 0;
  for (; boundary < kBuckets - 1 && sum + histogram[boundary] < mass; ++boundary) sum += histogram[boundary];

  ranked_.clear();
  int count = 0;
  for (int i = 0; i < kept_count_; ++i) {
    const int32_t id = kept_[i];
    if (bucket(id) < boundary) kept_[count++] = id;
    if (bucket(id) == boundary) ranked_.push_back({logits[id], id});
  }
  std::sort(ranked_.begin(), ranked_.end());
  for (const Ranked& r : ranked_) {
    if (count && sum >= mass) break;
    kept_[count++] = r.id;
    sum += weights_[r.id];
  }
  kept_count_ = count;
}

// Leaves the surviving candidates in `kept_`, each with a positive weight. The likeliest weighs 1.
void Sampler::filter(const SamplingOptions& o, const float* logits, float peak) {
  if (o.temperature < kGreedyBelow || o.top_p == 0) {
    keep_top(logits, 1);
    weights_[kept_[0]] = 1;
    return;
  }
  const bool top_k_last = o.top_k && o.top_p_first;
  double total = 0;
  if (o.top_k && !top_k_last) {
    keep_top(logits, o.top_k);
    for (int i = 0; i < kept_count_; ++i) {
      total += kernels_.weigh(logits + kept_[i], 1, peak, o.temperature, &weights_[kept_[i]]);
    }
  } else {
    total = kernels_.weigh(logits, vocabulary_, peak, o.temperature, weights_.data());
    // Everything under the first floor together weighs less than top-p leaves out.
    const double floor = std::max((1 - o.top_p) * total / vocabulary_, o.min_p) * 0.99;
    kept_count_ = kernels_.collect(weights_.data(), 0, vocabulary_, static_cast<float>(floor), kept_.data());
  }
  if (o.top_p < 1) keep_mass(logits, o.top_p * total * (1 - kMassSlack));
  if (top_k_last) {
    rank_kept(logits, o.top_k);
    kept_count_ = 0;
    for (const Ranked& r : ranked_) kept_[kept_count_++] = r.id;
  }
  const float least = std::max(static_cast<float>(o.min_p * (1 - kMassSlack)), kLeast);
  const auto end =
      std::remove_if(kept_.begin(), kept_.begin() + kept_count_, [&](int32_t id) { return weights_[id] < least; });
  kept_count_ = static_cast<int>(end - kept_.begin());
}

// Gumbel-max as a race: each candidate's key is its weight over an exponential draw that depends only on
// (seed, position, id). The order of the keys is an order of draws without replacement.
void Sampler::race(uint64_t seed, size_t position, std::span<int32_t> drawn) {
  const uint64_t stream = mix(mix(seed + kGolden) + position * kGolden);
  ranked_.clear();
  for (int i = 0; i < kept_count_; ++i) {
    const int32_t id = kept_[i];
    const auto odd = static_cast<int64_t>(mix(stream + (id + 1) * kGolden) >> 11 | 1);
    const double uniform = static_cast<double>(odd) * 0x1p-53;
    // The exponential draw is at least `uniform`, which rules out most candidates without a logarithm.
    if (ranked_.size() == drawn.size() && weights_[id] < ranked_.front().key * uniform * 0.99) continue;
    offer({weights_[id] / -scalar::log(1 - uniform), id}, drawn.size());
  }
  std::sort_heap(ranked_.begin(), ranked_.end());
  for (size_t i = 0; i < ranked_.size(); ++i) drawn[i] = ranked_[i].id;
}

bool Sampler::draw(const SamplingOptions& o, std::span<const int32_t> history, std::span<int32_t> drawn, Listing from) {
  const float* logits = adjust(o, history);
  const float peak = logits == logits_ ? peak_ : kernels_.peak(logits, vocabulary_);
  if (peak == -INFINITY) return false;
  filter(o, logits, peak);
  race(o.seed, history.size(), drawn);
  if (from.ids.empty()) return true;

  double total = 0;
  for (int i = 0; i < kept_count_; ++i) total += weights_[kept_[i]];
  rank_kept(logits, from.ids.size());
  for (size_t i = 0; i < ranked_.size(); ++i) {
    from.ids[i] = ranked_[i].id;
    from.logprobs[i] = static_cast<float>(scalar::log(weights_[ranked_[i].id] / total));
  }
  return true;
}

float Sampler::describe(int32_t token, Listing top) {
  const double log_total = scalar::log(kernels_.weigh(logits_, vocabulary_, peak_, 1, weights_.data()));
  const auto logprob = [&](int32_t id) {
    return static_cast<float>(std::max<double>((double{logits_[id]} - peak_) - log_total, -kLargest));
  };
  if (!top.ids.empty()) {
    keep_top(logits_, static_cast<int>(top.ids.size()));
    for (int i = 0; i < kept_count_; ++i) {
      top.ids[i] = kept_[i];
      top.logprobs[i] = logprob(kept_[i]);
    }
  }
  return logprob(token);
}

}  // namespace tokenloom
