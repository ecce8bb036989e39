#include "sampler.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>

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

// Up to here comparisons rank candidates soonest. Past it a radix sort does, whose cost is linear.
constexpr int kFewCandidates = 512;
constexpr int kDigitBits = 11, kDigits = 1 << kDigitBits;

// Rises as the logit falls. The addition makes both zeros, and the subnormals that count as zero, alike.
uint32_t rank_key(float logit) {
  const auto bits = std::bit_cast<int32_t>(logit + 0.0f);
  return bits ^ (~bits >> 31 & 0x7fffffff);
}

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
      seed(static_cast<uint64_t>(args.integer64("seed"))),
      prompt_tokens(args.integer("prompt_tokens", 0)) {
  if (!args.has("bias_ids")) return;
  bias_ids = args.array<const int32_t>("bias_ids");
  bias_values = args.array<const float>("bias_values", bias_ids.size());
  for (int32_t id : bias_ids) require(id >= 0 && id < vocabulary, "bias_ids", "outside the vocabulary");
  for (float value : bias_values) require(value <= kLargest, "bias_values", "NaN or +infinity");
}

Tally::Tally(const Args& args, int vocabulary, int most_tokens)
    : length(args.integer("length", 0, most_tokens)),
      ids(args.array<const int32_t>("ids")),
      counts(args.array<const int32_t>("counts", ids.size())) {
  for (int32_t id : ids) require(id >= 0 && id < vocabulary, "ids", "outside the vocabulary");
  for (int32_t count : counts) require(count >= 0 && count <= kMaxSize, "counts", "out of range");
}

Sampler::Sampler(const Kernels& kernels, int vocabulary)
    : kernels_(kernels),
      vocabulary_(vocabulary),
      adjusted_(vocabulary),
      weights_(vocabulary),
      counts_(vocabulary),
      kept_(vocabulary),
      sorting_(new uint64_t[size_t{2} * vocabulary]) {
  ranked_.reserve(vocabulary);
  near_.reserve(vocabulary);
}

bool Sampler::open(const float* logits) {
  logits_ = logits;
  peak_ = kernels_.peak(logits, vocabulary_);
  return std::isfinite(peak_);
}

const float* Sampler::adjust(const SamplingOptions& o, const History& history) {
  if (!o.penalised() && o.bias_ids.empty() && !o.allowed) return logits_;
  std::copy_n(logits_, vocabulary_, adjusted_.begin());
  if (o.allowed) ban_others(o.allowed, adjusted_);
  for (size_t i = 0; i < o.bias_ids.size(); ++i) {
    float& x = adjusted_[o.bias_ids[i]];
    x = x == -INFINITY || o.bias_values[i] == -INFINITY ? -INFINITY : finite(x + o.bias_values[i]);
  }
  if (!o.penalised()) return adjusted_.data();

  const auto penalise = [&](int32_t id, int32_t generated) {
    float& x = adjusted_[id];
    if (x == -INFINITY) return;
    x = finite(x > 0 ? x / o.repetition_penalty : x * o.repetition_penalty);
    if (generated) x = finite(x - (o.presence_penalty + o.frequency_penalty * static_cast<float>(generated)));
  };
  // Bit 0 marks a token as seen since the tally; the rest counts how often it was generated.
  const auto& [tokens, tally] = history;
  for (size_t i = tally.length; i < tokens.size(); ++i) {
    counts_[tokens[i]] = (counts_[tokens[i]] | 1) + (i < static_cast<size_t>(o.prompt_tokens) ? 0 : 2);
  }
  for (size_t i = 0; i < tally.ids.size(); ++i) {
    penalise(tally.ids[i], tally.counts[i] + std::exchange(counts_[tally.ids[i]], 0) / 2);
  }
  for (int32_t id : tokens.subspan(tally.length)) {
    if (const int32_t count = std::exchange(counts_[id], 0)) penalise(id, count / 2);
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

// Puts the highest first. Ties must come in order of id, and stay so.
void Sampler::sort_by_logit(const float* logits, std::span<int32_t> ids) {
  uint64_t *from = sorting_.get(), *to = from + ids.size();
  for (size_t i = 0; i < ids.size(); ++i) from[i] = uint64_t{rank_key(logits[ids[i]])} << 32 | ids[i];
  if (ids.size() <= kFewCandidates) {
    std::sort(from, to);
  } else {
    for (int shift = 32; shift < 64; shift += kDigitBits, std::swap(from, to)) {
      std::array<int, kDigits> places{};
      for (size_t i = 0; i < ids.size(); ++i) ++places[from[i] >> shift & (kDigits - 1)];
      std::exclusive_scan(places.begin(), places.end(), places.begin(), 0);
      for (size_t i = 0; i < ids.size(); ++i) to[places[from[i] >> shift & (kDigits - 1)]++] = from[i];
    }
  }
  for (size_t i = 0; i < ids.size(); ++i) ids[i] = static_cast<int32_t>(from[i]);
}

// Keeps the `count` highest of the whole vocabulary, best first if they must be `ordered`.
void Sampler::keep_top(const float* logits, int count, bool ordered) {
  if (count > kFewCandidates) {
    kept_count_ = kernels_.collect(logits, 0, vocabulary_, -INFINITY, kept_.data());
    return ordered ? rank_kept(logits, count) : keep_count(logits, count);
  }
  constexpr int kStretch = 512;
  ranked_.clear();
  for (int begin = 0; begin < vocabulary_; begin += kStretch) {
    const float floor = std::ssize(ranked_) == count ? static_cast<float>(ranked_.front().key) : -INFINITY;
    const int found = kernels_.collect(logits, begin, std::min(begin + kStretch, vocabulary_), floor, kept_.data());
    for (int i = 0; i < found; ++i) offer({logits[kept_[i]], kept_[i]}, count);
  }
  keep_ranked();
}

// Keeps the candidates whose buckets are before `boundary`, and puts those in it into `near_`, best first.
void Sampler::split(const float* logits, const auto& bucket, int boundary) {
  int count = 0;
  near_.clear();
  for (int i = 0; i < kept_count_; ++i) {
    const int32_t id = kept_[count] = kept_[i];
    count += bucket(id) < boundary;
    if (bucket(id) == boundary) near_.push_back(id);
  }
  kept_count_ = count;
  sort_by_logit(logits, near_);
}

// Keeps the `count` highest of the candidates. A histogram over the logits' leading bits finds the boundary.
void Sampler::keep_count(const float* logits, int count) {
  if (count >= kept_count_) return;
  const auto bucket = [&](int32_t id) { return static_cast<int>(rank_key(logits[id]) >> (32 - kDigitBits)); };
  std::array<int, kDigits> histogram{};
  for (int i = 0; i < kept_count_; ++i) ++histogram[bucket(kept_[i])];
  int boundary = 0;
  for (int sum = histogram[0]; sum < count;) sum += histogram[++boundary];
  split(logits, bucket, boundary);
  std::copy_n(near_.begin(), count - kept_count_, kept_.begin() + kept_count_);
  kept_count_ = count;
}

// Keeps the `count` highest of the candidates, best first.
void Sampler::rank_kept(const float* logits, int count) {
  if (count > kFewCandidates) {
    keep_count(logits, count);
    return sort_by_logit(logits, std::span(kept_).first(kept_count_));
  }
  ranked_.clear();
  for (int i = 0; i < kept_count_; ++i) offer({logits[kept_[i]], kept_[i]}, count);
  keep_ranked();
}

void Sampler::keep_ranked() {
  std::sort_heap(ranked_.begin(), ranked_.end());
  kept_count_ = 0;
  for (const Ranked& r : ranked_) kept_[kept_count_++] = r.id;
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

  split(logits, bucket, boundary);
  for (int32_t id : near_) {
    if (kept_count_ && sum >= mass) break;
    kept_[kept_count_++] = id;
    sum += weights_[id];
  }
}

// Leaves the surviving candidates in `kept_`, each with a positive weight. The likeliest weighs 1.
// Their order counts only where their weights are summed: for top-p, or because they are to be `listed`.
void Sampler::filter(const SamplingOptions& o, const float* logits, float peak, bool listed) {
  if (o.temperature < kGreedyBelow || o.top_p == 0) {
    keep_top(logits, 1);
    weights_[kept_[0]] = 1;
    return;
  }
  double total = 0;
  if (o.top_k) {
    keep_top(logits, o.top_k, listed || o.top_p < 1);
    const bool many = kept_count_ > vocabulary_ / kLanes;
    if (many) kernels_.weigh(logits, vocabulary_, peak, o.temperature, weights_.data());
    for (int32_t id : std::span(kept_).first(kept_count_)) {
      if (!many) kernels_.weigh(logits + id, 1, peak, o.temperature, &weights_[id]);
      total += weights_[id];
    }
  } else {
    total = kernels_.weigh(logits, vocabulary_, peak, o.temperature, weights_.data());
    // Everything under the first floor together weighs less than top-p leaves out.
    const double floor = std::max((1 - o.top_p) * total / vocabulary_, o.min_p) * 0.99;
    kept_count_ = kernels_.collect(weights_.data(), 0, vocabulary_, static_cast<float>(floor), kept_.data());
  }
  if (o.top_p < 1) keep_mass(logits, o.top_p * total * (1 - kMassSlack));
  const float least = std::max(static_cast<float>(o.min_p * (1 - kMassSlack)), kLeast);
  const auto end =
      std::remove_if(kept_.begin(), kept_.begin() + kept_count_, [&](int32_t id) { return weights_[id] < least; });
  kept_count_ = static_cast<int>(end - kept_.begin());
}

// Gumbel-max as a race: each candidate's key is its weight over an exponential draw that depends only on
// (seed, position, id).
int32_t Sampler::race(uint64_t seed, size_t position) const {
  const uint64_t stream = mix(mix(seed + kGolden) + position * kGolden);
  Ranked best{0, kept_[0]};
  for (int i = 0; i < kept_count_; ++i) {
    const int32_t id = kept_[i];
    const auto odd = static_cast<int64_t>(mix(stream + (id + 1) * kGolden) >> 11 | 1);
    const double uniform = static_cast<double>(odd) * 0x1p-53;
    // The exponential draw is at least `uniform`, which rules out most candidates without a logarithm.
    if (weights_[id] < best.key * uniform * 0.99) continue;
    best = std::min(best, Ranked{weights_[id] / -scalar::log(1 - uniform), id});
  }
  return best.id;
}

int32_t Sampler::draw(const SamplingOptions& o, const History& history, Listing from) {
  const float* logits = adjust(o, history);
  const float peak = logits == logits_ ? peak_ : kernels_.peak(logits, vocabulary_);
  if (peak == -INFINITY) return kAllBanned;
  filter(o, logits, peak, !from.ids.empty());
  const int32_t drawn = race(o.seed, history.tokens.size());
  if (from.ids.empty()) return drawn;

  double total = 0;
  for (int i = 0; i < kept_count_; ++i) total += weights_[kept_[i]];
  rank_kept(logits, static_cast<int>(from.ids.size()));
  for (int i = 0; i < kept_count_; ++i) {
    from.ids[i] = kept_[i];
    from.logprobs[i] = static_cast<float>(scalar::log(weights_[kept_[i]] / total));
  }
  return drawn;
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
