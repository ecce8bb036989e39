// Gated DeltaNet, as models/architecture.py defines it. Prompts take the same steps as decoding, a token at a time.
//
// A state is the last `taps - 1` inputs of the convolution, and then each value head's matrix in blocks of
// kDeltaColumns.
#include <cmath>
#include <cstring>

#include "ops.h"
#include "scalar_math.h"

namespace tokenloom {
namespace {

constexpr int kMaxHeads = 1024, kMaxDim = 1024;
constexpr int kRowsPerTask = 8;
constexpr double kUnitEpsilon = 1e-6;

double bounded_exp(double x) { return std::isnan(x) ? x : scalar::exp(std::clamp(x, -700.0, 700.0)); }
double softplus(double x) { return x < 30 ? scalar::log(1 + bounded_exp(x)) : x; }

class Delta final : public Op {
 public:
  explicit Delta(const Args& args)
      : in_(args, "in"),
        out_(args, "out"),
        key_heads_(args.integer("key_heads", 1, kMaxHeads)),
        heads_(args.integer("value_heads", 1, kMaxHeads)),
        key_dim_(args.integer("key_dim", 1, kMaxDim)),
        dim_(args.integer("value_dim", 1, kMaxDim)),
        taps_(args.integer("taps", 1, kMaxTaps)),
        channels_(2 * key_heads_ * key_dim_ + heads_ * dim_),
        tiled_(args.flag("tiled")),
        history_floats_(round_up((taps_ - 1) * channels_, kLanes)),
        head_floats_(key_dim_ * round_up(dim_, kDeltaColumns)),
        state_floats_(history_floats_ + heads_ * head_floats_),
        decay_bias_(args.array<const float>("decay_bias", heads_).data()),
        norm_(args.record("norm"), dim_),
        states_(args.array<float>("states")),
        query_factors_(key_dim_, 1.0f / static_cast<float>(key_dim_)),
        key_factors_(key_dim_, 1 / std::sqrt(static_cast<float>(key_dim_))),
        zeros_(channels_) {
    require(heads_ % key_heads_ == 0, "key_heads", "must divide the value heads");
    require(in_.width() == channels_ + heads_ * (dim_ + 2) && !in_.wanted_only(), "in", "does not match the heads");
    require(out_.width() == heads_ * dim_ && !out_.wanted_only(), "out", "does not match the heads");
    const auto convolution = args.array<const float>("convolution", channels_ * taps_);
    for (int i = 0; i < channels_ * taps_; ++i) filters_.push_back(convolution[i % channels_ * taps_ + i / channels_]);
    for (float rate : args.array<const float>("rates", heads_)) {
      rates_.push_back(args.flag("log_rates") ? -bounded_exp(rate) : rate);
    }
  }

  void run(const Context& c) override {
    const int tokens = in_.count(c.batch);
    out_.count(c.batch);
    require(c.batch.sequences.size() * heads_ <= kMaxSize, "sequences", "too many for one step");
    for (const Sequence& s : c.batch.sequences) {
      const size_t states = states_.size() / state_floats_;
      require(s.state_after > 0 && static_cast<size_t>(s.state_to) < states, "state_to", "outside the states");
      require(!s.start || (static_cast<size_t>(s.state_from) < states && s.state_from != s.state_to), "state_from",
              "must be another of the states");
    }
    mixed_ = reinterpret_cast<float*>(c.shared.reserve(sizeof(float) * tokens * channels_));
    c.for_rows(tokens, kRowsPerTask, [&](int row, int) { convolve(c.kernels, c.batch.owner(row), row); });
    const WorkerScratch scratch = c.per_worker(sizeof(float) * head_floats_);
    c.pool.run(static_cast<int>(c.batch.sequences.size()) * heads_, [&](int task, int worker) {
      recur(c.kernels, c.batch.sequences[task / heads_], task % heads_, scratch.of<float>(worker));
    });
  }

 private:
  float* state(int index) const { return states_.data() + index * state_floats_; }

  void convolve(const Kernels& k, const Sequence& s, int row) const {
    const int token = row - s.row;
    const float* inputs[kMaxTaps];
    for (int tap = 0; tap < taps_; ++tap) {
      const int at = token + tap - (taps_ - 1);
      inputs[tap] = at >= 0   ? in_[s.row + at]
                    : s.start ? state(s.state_from) + (token + tap) * channels_
                              : zeros_.data();
    }
    float* mixed = mixed_ + static_cast<size_t>(row) * channels_;
    k.convolve(inputs, filters_.data(), nullptr, taps_, channels_, Activation::silu, mixed);
    const auto epsilon = static_cast<float>(kUnitEpsilon / key_dim_);  // a unit vector is an RMS norm, scaled
    for (int h = 0; h < 2 * key_heads_; ++h, mixed += key_dim_) {
      k.normalise(mixed, mixed, key_dim_, (h < key_heads_ ? query_factors_ : key_factors_).data(), nullptr, epsilon,
                  false);
    }
    for (int tap = 1; tap < taps_ && token + 1 == s.state_after; ++tap) {
      std::memcpy(state(s.state_to) + (tap - 1) * channels_, inputs[tap], sizeof(float) * channels_);
    }
  }

  // Tokens past `state_after` go on in `spare`.
  void recur(const Kernels& k, const Sequence& s, int head, float* spare) const {
    const size_t own = history_floats_ + head * head_floats_;
    const int key_head = tiled_ ? head % key_heads_ : head / (heads_ / key_heads_);
    if (!s.start) std::fill_n(spare, head_floats_, 0.0f);
    DeltaStep step{};
    step.from = s.start ? state(s.state_from) + own : spare;
    step.key_dim = key_dim_;
    step.value_dim = dim_;
    for (int token = 0; token < s.count; ++token, step.from = step.to) {
      const float *mixed = mixed_ + static_cast<size_t>(s.row + token) * channels_,
                  *gates = in_[s.row + token] + channels_;
      const float b = gates[heads_ * dim_ + head], a = gates[heads_ * (dim_ + 1) + head];
      step.to = token < s.state_after ? state(s.state_to) + own : spare;
      step.query = mixed + key_head * key_dim_;
      step.key = step.query + key_heads_ * key_dim_;
      step.value = mixed + 2 * key_heads_ * key_dim_ + head * dim_;
      step.out = out_[s.row + token] + head * dim_;
      step.decay = static_cast<float>(bounded_exp(rates_[head] * softplus(double{a} + decay_bias_[head])));
      step.strength = static_cast<float>(1 / (1 + bounded_exp(-b)));
      k.delta(step);
      norm_.apply(k, step.out, step.out);
      k.combine({gates + head * dim_, step.out, nullptr, step.out, dim_, false, Activation::silu, 1});
    }
  }

  Rows in_, out_;
  int key_heads_, heads_, key_dim_, dim_, taps_, channels_;
  bool tiled_;
  size_t history_floats_, head_floats_, state_floats_;
  const float* decay_bias_;
  Normaliser norm_;
  std::span<float> states_;
  std::vector<float> query_factors_, key_factors_, zeros_, filters_;  // filters are [taps][channels]
  std::vector<double> rates_;
  float* mixed_ = nullptr;  // each token's queries, keys and values
};

}  // namespace

std::unique_ptr<Op> make_delta(const Args& args) { return std::make_unique<Delta>(args); }

}  // namespace tokenloom
