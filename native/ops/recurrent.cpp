// The recurrent layers that models/recurrent.py defines.
//
// A state is the last `(taps - 1) * dilation` inputs of the convolution, and then each head's matrix in blocks of
// kDeltaColumns. Prompts take the same steps as decoding, a token at a time, so chunks cannot change the bits.
#include <cmath>
#include <cstring>
#include <numeric>

#include "ops.h"
#include "scalar_math.h"

namespace tokenloom {
namespace {

constexpr int kMaxHeads = 1024, kMaxDim = 1024;
constexpr int kRowsPerTask = 8;
constexpr double kUnitEpsilon = 1e-6;

double bounded_exp(double x) { return std::isnan(x) ? x : scalar::exp(std::clamp(x, -700.0, 700.0)); }
double softplus(double x) { return x < 30 ? scalar::log(1 + bounded_exp(x)) : x; }

// Each head's negative rate of decay.
std::vector<double> read_rates(const Args& args, int heads) {
  std::vector<double> rates;
  for (float rate : args.array<const float>("rates", heads).first(heads)) {
    rates.push_back(args.flag("log_rates") ? -bounded_exp(rate) : rate);
  }
  return rates;
}

// A layer's states, and the causal convolution that begins every kind of layer.
class States {
 public:
  States(const Args& args, int channels, int heads, int rows, int columns)
      : channels_(channels),
        heads_(heads),
        taps_(args.integer("taps", heads ? 1 : 2, kMaxTaps)),
        dilation_(args.has("dilation") ? args.integer("dilation", 1, kMaxTaps) : 1),
        history_((taps_ - 1) * dilation_),
        history_floats_(round_up(history_ * channels, kLanes)),
        head_floats_(rows * round_up(columns, kDeltaColumns)),
        state_floats_(history_floats_ + heads * head_floats_),
        bias_(args.optional_array<const float>("convolution_bias", channels)),
        states_(args.array<float>("states")),
        zeros_(channels) {
    const auto convolution = args.array<const float>("convolution", channels * taps_);
    for (int i = 0; i < channels * taps_; ++i) filters_.push_back(convolution[i % channels * taps_ + i / channels]);
  }

  void check(const Batch& batch) const {
    require(batch.sequences.size() * heads_ <= kMaxSize, "sequences", "too many for one step");
    const size_t count = states_.size() / state_floats_;
    for (const Sequence& s : batch.sequences) {
      require(s.state_after > 0 && static_cast<size_t>(s.state_to) < count, "state_to", "outside the states");
      require(!s.start || (static_cast<size_t>(s.state_from) < count && s.state_from != s.state_to), "state_from",
              "must be another of the states");
    }
  }

  // Convolves one row, and keeps the inputs that its state needs. The step's inputs lie `stride` apart from `first`.
  void convolve(const Context& c, int row, const float* first, size_t stride, Activation activation, float* out) const {
    const Sequence& s = c.batch.owner(row);
    const int token = row - s.row;
    const auto earlier = [&](int back) -> const float* {
      const int at = token - back;
      return at >= 0   ? first + (s.row + at) * stride
             : s.start ? state(s.state_from) + (history_ + at) * channels_
                       : zeros_.data();
    };
    const float* inputs[kMaxTaps];
    for (int tap = 0; tap < taps_; ++tap) inputs[tap] = earlier(history_ - tap * dilation_);
    c.kernels.convolve(inputs, filters_.data(), bias_, taps_, channels_, activation, out);
    for (int i = 0; i < history_ && token + 1 == s.state_after; ++i) {
      std::memcpy(state(s.state_to) + i * channels_, earlier(history_ - 1 - i), sizeof(float) * channels_);
    }
  }

  // A head's matrix before the step, where it is kept after `state_after` tokens, and where any later tokens go on.
  struct Memory {
    const float* from;
    float *kept, *spare;
  };

  // Calls `each(sequence, head, memory)`, a task for each, so that a matrix stays in one core's cache.
  template <class Each>
  void for_heads(const Context& c, const Each& each) const {
    const WorkerScratch scratch = c.per_worker(sizeof(float) * head_floats_);
    c.pool.run(static_cast<int>(c.batch.sequences.size()) * heads_, [&](int task, int worker) {
      const Sequence& s = c.batch.sequences[task / heads_];
      const size_t own = history_floats_ + task % heads_ * head_floats_;
      float* spare = scratch.of<float>(worker);
      if (!s.start) std::fill_n(spare, head_floats_, 0.0f);
      each(s, task % heads_, Memory{s.start ? state(s.state_from) + own : spare, state(s.state_to) + own, spare});
    });
  }

 private:
  float* state(int index) const { return states_.data() + index * state_floats_; }

  int channels_, heads_, taps_, dilation_, history_;
  size_t history_floats_, head_floats_, state_floats_;
  const float* bias_;
  std::span<float> states_;
  std::vector<float> zeros_, filters_;  // filters are [taps][channels]
};

float* rows_in_scratch(const Context& c, int width) {
  return reinterpret_cast<float*>(c.shared.reserve(sizeof(float) * c.batch.tokens * width));
}

void require_widths(const Rows& in, int in_width, const Rows& out, int out_width) {
  require(in.width() == in_width && !in.wanted_only(), "in", "does not match the layer's sizes");
  require(out.width() == out_width && !out.wanted_only(), "out", "does not match the layer's sizes");
}

class Delta final : public Op {
 public:
  explicit Delta(const Args& args)
      : in_(args, "in"),
        out_(args, "out"),
        key_heads_(args.integer("key_heads", 1, kMaxHeads)),
        heads_(args.integer("value_heads", 1, kMaxHeads)),
        key_dim_(args.integer("key_dim", 1, kMaxDim)),
        dim_(args.integer("value_dim", 1, kMaxDim)),
        channels_(2 * key_heads_ * key_dim_ + heads_ * dim_),
        tiled_(args.flag("tiled")),
        gating_(args.flag("sigmoid_gates") ? Activation::sigmoid : Activation::silu),
        states_(args, channels_, heads_, key_dim_, dim_),
        decay_bias_(args.array<const float>("decay_bias", heads_).data()),
        norm_(args.record("norm"), dim_),
        query_factors_(key_dim_, 1.0f / static_cast<float>(key_dim_)),
        key_factors_(key_dim_, 1 / std::sqrt(static_cast<float>(key_dim_))),
        rates_(read_rates(args, heads_)) {
    require(heads_ % key_heads_ == 0, "key_heads", "must divide the value heads");
    require_widths(in_, channels_ + heads_ * (dim_ + 2), out_, heads_ * dim_);
  }

  void run(const Context& c) override {
    const int tokens = in_.count(c.batch);
    out_.count(c.batch);
    states_.check(c.batch);
    mixed_ = rows_in_scratch(c, channels_);
    c.for_rows(tokens, kRowsPerTask, [&](int row, int) { convolve(c, row); });
    states_.for_heads(c,
                      [&](const Sequence& s, int head, States::Memory memory) { recur(c.kernels, s, head, memory); });
  }

 private:
  void convolve(const Context& c, int row) const {
    float* mixed = mixed_ + static_cast<size_t>(row) * channels_;
    states_.convolve(c, row, in_[0], in_.width(), Activation::silu, mixed);
    const auto epsilon = static_cast<float>(kUnitEpsilon / key_dim_);  // a unit vector is an RMS norm, scaled
    for (int h = 0; h < 2 * key_heads_; ++h, mixed += key_dim_) {
      const float* factors = (h < key_heads_ ? query_factors_ : key_factors_).data();
      c.kernels.normalise(mixed, mixed, key_dim_, factors, nullptr, epsilon, false);
    }
  }

  void recur(const Kernels& k, const Sequence& s, int head, States::Memory memory) const {
    const int key_head = tiled_ ? head % key_heads_ : head / (heads_ / key_heads_);
    DeltaStep step{};
    step.from = memory.from;
    step.key_dim = key_dim_;
    step.value_dim = dim_;
    for (int token = 0; token < s.count; ++token, step.from = step.to) {
      const float *mixed = mixed_ + static_cast<size_t>(s.row + token) * channels_,
                  *gates = in_[s.row + token] + channels_;
      const float b = gates[heads_ * dim_ + head], a = gates[heads_ * (dim_ + 1) + head];
      step.to = token < s.state_after ? memory.kept : memory.spare;
      step.query = mixed + key_head * key_dim_;
      step.key = step.query + key_heads_ * key_dim_;
      step.value = mixed + 2 * key_heads_ * key_dim_ + head * dim_;
      step.out = out_[s.row + token] + head * dim_;
      step.decay = static_cast<float>(bounded_exp(rates_[head] * softplus(double{a} + decay_bias_[head])));
      step.strength = static_cast<float>(1 / (1 + bounded_exp(-b)));
      k.delta(step);
      norm_.apply(k, step.out, step.out);
      k.combine({gates + head * dim_, step.out, nullptr, step.out, dim_, false, gating_, 1});
    }
  }

  Rows in_, out_;
  int key_heads_, heads_, key_dim_, dim_, channels_;
  bool tiled_;
  Activation gating_;
  States states_;
  const float* decay_bias_;
  Normaliser norm_;
  std::vector<float> query_factors_, key_factors_;
  std::vector<double> rates_;
  float* mixed_ = nullptr;  // each token's queries, keys and values
};

class Mamba2 final : public Op {
 public:
  explicit Mamba2(const Args& args)
      : in_(args, "in"),
        out_(args, "out"),
        heads_(args.integer("heads", 1, kMaxHeads)),
        groups_(args.integer("groups", 1, kMaxHeads)),
        dim_(args.integer("head_dim", 1, kMaxDim)),
        state_size_(args.integer("state_size", 1, kMaxDim)),
        inner_(heads_ * dim_),
        channels_(inner_ + 2 * groups_ * state_size_),
        states_(args, channels_, heads_, state_size_, dim_),
        step_bias_(args.array<const float>("step_bias", heads_).data()),
        skips_(args.array<const float>("skips", heads_).data()),
        gains_(args.record("norm").array<const float>("weight", inner_).data()),
        epsilon_(static_cast<float>(args.record("norm").real("epsilon", 0, 1e30))),
        least_step_(static_cast<float>(args.real("least_step", 0, 1e30))),
        most_step_(static_cast<float>(args.real("most_step", 0, 1e30))),
        rates_(read_rates(args, heads_)) {
    require(heads_ % groups_ == 0, "groups", "must divide the heads");
    require_widths(in_, inner_ + channels_ + heads_, out_, inner_);
  }

  void run(const Context& c) override {
    const int tokens = in_.count(c.batch);
    out_.count(c.batch);
    states_.check(c.batch);
    mixed_ = rows_in_scratch(c, channels_);
    c.for_rows(tokens, kRowsPerTask, [&](int row, int) {
      states_.convolve(c, row, in_[0] + inner_, in_.width(), Activation::silu, mixed(row));
    });
    states_.for_heads(c, [&](const Sequence& s, int head, States::Memory memory) {
      scan(c.kernels, head, s.row, s.state_after, memory.from, memory.kept);
      scan(c.kernels, head, s.row + s.state_after, s.count - s.state_after, memory.kept, memory.spare);
    });
    c.for_rows(tokens, kRowsPerTask, [&](int row, int) {
      float* out = out_[row];
      c.kernels.combine({in_[row], out, nullptr, out, inner_, false, Activation::silu, 1});
      for (int width = inner_ / groups_, i = 0; i < inner_; i += width) {
        c.kernels.normalise(out + i, out + i, width, gains_ + i, nullptr, epsilon_, false);
      }
    });
  }

 private:
  float* mixed(int row) const { return mixed_ + static_cast<size_t>(row) * channels_; }

  void scan(const Kernels& k, int head, int row, int tokens, const float* from, float* to) const {
    if (!tokens) return;
    const float* b = mixed(row) + inner_ + head / (heads_ / groups_) * state_size_;
    k.scan({.from = from,
            .x = mixed(row) + head * dim_,
            .b = b,
            .c = b + groups_ * state_size_,
            .step = in_[row] + inner_ + channels_ + head,
            .to = to,
            .out = out_[row] + head * dim_,
            .stride = static_cast<size_t>(channels_),
            .step_stride = static_cast<size_t>(in_.width()),
            .out_stride = static_cast<size_t>(inner_),
            .tokens = tokens,
            .state_size = state_size_,
            .dim = dim_,
            .rate = static_cast<float>(std::max(rates_[head], -1e30)),
            .step_bias = step_bias_[head],
            .least_step = least_step_,
            .most_step = most_step_,
            .skip = skips_[head]});
  }

  Rows in_, out_;
  int heads_, groups_, dim_, state_size_, inner_, channels_;
  States states_;
  const float *step_bias_, *skips_, *gains_;
  float epsilon_, least_step_, most_step_;
  std::vector<double> rates_;
  float* mixed_ = nullptr;  // each token's x, B and C
};

class ShortConv final : public Op {
 public:
  explicit ShortConv(const Args& args)
      : in_(args, "in"),
        out_(args, "out"),
        width_(args.integer("width", 1, kMaxHeads * kMaxDim)),
        states_(args, width_, 0, 0, 0) {
    require_widths(in_, 3 * width_, out_, width_);
  }

  void run(const Context& c) override {
    const int tokens = in_.count(c.batch);
    out_.count(c.batch);
    states_.check(c.batch);
    float* gated = rows_in_scratch(c, width_);
    const auto multiply = [&](const float* a, const float* b, float* out) {
      c.kernels.combine({a, b, nullptr, out, width_, false, Activation::none, 1});
    };
    c.for_rows(tokens, kRowsPerTask, [&](int row, int) {
      multiply(in_[row], in_[row] + 2 * width_, gated + static_cast<size_t>(row) * width_);
    });
    c.for_rows(tokens, kRowsPerTask, [&](int row, int) {
      states_.convolve(c, row, gated, width_, Activation::none, out_[row]);
      multiply(in_[row] + width_, out_[row], out_[row]);
    });
  }

 private:
  Rows in_, out_;
  int width_;
  States states_;
};

class NgramGate final : public Op {
 public:
  explicit NgramGate(const Args& args)
      : in_(args, "in"),
        out_(args, "out"),
        streams_(args.integer("streams", 1, 32)),
        width_(args.integer("width", 1, 32 * kMaxDim)),
        channels_(streams_ * width_),
        states_(args, channels_, 0, 0, 0),
        gains_(args.record("norm").array<const float>("weight", channels_).data()),
        epsilon_(static_cast<float>(args.record("norm").real("epsilon", 0, 1e30))) {
    require_widths(in_, channels_ + width_, out_, channels_);
  }

  void run(const Context& c) override {
    const int tokens = in_.count(c.batch);
    out_.count(c.batch);
    states_.check(c.batch);
    float* const normed = rows_in_scratch(c, 2 * channels_);  // each token's, and then its gated values
    const size_t stride = 2 * channels_;
    c.for_rows(tokens, kRowsPerTask, [&](int row, int) {
      for (int i = 0; i < channels_; i += width_) {
        const float gate = gate_of(in_[row] + i);
        float *const own = normed + row * stride + i, *const gated = own + channels_;
        c.kernels.combine({&gate, in_[row] + channels_, nullptr, gated, width_, true, Activation::sigmoid, 1});
        c.kernels.normalise(gated, own, width_, gains_ + i, nullptr, epsilon_, false);
      }
    });
    c.for_rows(tokens, kRowsPerTask, [&](int row, int) {
      states_.convolve(c, row, normed, stride, Activation::silu, out_[row]);
      const float* gated = normed + row * stride + channels_;
      c.kernels.combine({out_[row], nullptr, gated, out_[row], channels_, false, Activation::none, 1});
    });
  }

 private:
  float gate_of(const float* products) const {
    const double match = std::accumulate(products, products + width_, 0.0) / std::sqrt(width_);
    return match ? static_cast<float>(std::copysign(std::sqrt(std::max(std::abs(match), 1e-6)), match)) : 0;
  }

  Rows in_, out_;
  int streams_, width_, channels_;
  States states_;
  const float* gains_;
  float epsilon_;
};

}  // namespace

std::unique_ptr<Op> make_delta(const Args& args) { return std::make_unique<Delta>(args); }
std::unique_ptr<Op> make_mamba2(const Args& args) { return std::make_unique<Mamba2>(args); }
std::unique_ptr<Op> make_ngram_gate(const Args& args) { return std::make_unique<NgramGate>(args); }
std::unique_ptr<Op> make_short_conv(const Args& args) { return std::make_unique<ShortConv>(args); }

}  // namespace tokenloom
