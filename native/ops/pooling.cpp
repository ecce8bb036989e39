// Operations that make one wanted row out of several tokens' rows. Each column is summed in the order of the tokens.
#include <cmath>
#include <cstring>

#include "ops.h"

namespace tokenloom {
namespace {

enum class Pooling { first, max, mean, mean_sqrt, weighted_mean };

// Gives each wanted row of a sequence the pooling of its tokens from "pooled_from" on, which must all be in the step.
class PoolRows final : public Op {
 public:
  explicit PoolRows(const Args& args)
      : in_(args, "in"),
        out_(args, "out"),
        pooling_(args.choice<Pooling>("pooling", {"cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"})) {
    require(in_.width() == out_.width() && !in_.wanted_only() && out_.wanted_only(), "out", "does not match the input");
  }

  void run(const Context& c) override {
    in_.count(c.batch);
    out_.count(c.batch);
    firsts_.clear();
    for (const Sequence& s : c.batch.sequences) {
      require(!s.wanted || !s.start, "start", "a text to pool must be whole");
      firsts_.push_back(s.args->has("pooled_from") ? s.args->integer("pooled_from", 0, s.start + s.count - 1) : 0);
    }
    c.for_rows(static_cast<int>(firsts_.size()), 1, [&](int index, int) {
      const Sequence& s = c.batch.sequences[index];
      if (s.wanted) pool(c.kernels, s, firsts_[index], out_[s.wanted_row]);
      for (int i = 1; i < s.wanted; ++i) std::copy_n(out_[s.wanted_row], out_.width(), out_[s.wanted_row + i]);
    });
  }

 private:
  void pool(const Kernels& k, const Sequence& s, int first, float* out) const {
    const int width = in_.width();
    std::memmove(out, in_[s.row + first], sizeof(float) * width);
    if (pooling_ == Pooling::first) return;
    if (pooling_ == Pooling::max) {
      for (int token = first + 1; token < s.count; ++token) {
        const float* row = in_[s.row + token];
        for (int i = 0; i < width; ++i) out[i] = row[i] > out[i] || row[i] != row[i] ? row[i] : out[i];
      }
      return;
    }
    std::fill_n(out, width, 0.0f);
    double total = 0;
    for (int token = first; token < s.count; ++token) {
      const float weight = pooling_ == Pooling::weighted_mean ? static_cast<float>(token + 1) : 1;
      k.combine({&weight, in_[s.row + token], out, out, width, true, Activation::none, 1});
      total += weight;
    }
    const double divisor = pooling_ == Pooling::mean_sqrt ? std::sqrt(total) : total;
    k.combine({out, nullptr, nullptr, out, width, false, Activation::none, static_cast<float>(1 / divisor)});
  }

  Rows in_, out_;
  Pooling pooling_;
  std::vector<int> firsts_;
};

// Makes a wanted row of each "run" of tokens: their rows side by side, or their mean if the output is only as wide.
class Merge final : public Op {
 public:
  explicit Merge(const Args& args) : in_(args, "in"), out_(args, "out"), run_(args.integer("run", 1)) {
    require(out_.width() == in_.width() || out_.width() == int64_t{run_} * in_.width(), "out", "has the wrong width");
    require(!in_.wanted_only() && out_.wanted_only(), "out", "does not match the input");
  }

  void run(const Context& c) override {
    require(in_.count(c.batch) == int64_t{run_} * out_.count(c.batch), "sequences", "must want a row for each run");
    c.for_rows(c.batch.wanted, 16, [&](int row, int) {
      float* const out = out_[row];
      std::memmove(out, in_[row * run_], sizeof(float) * out_.width());
      for (int i = 1; i < run_ && out_.width() == in_.width(); ++i) {
        const float scale = i + 1 < run_ ? 1 : 1 / static_cast<float>(run_);
        c.kernels.combine({in_[row * run_ + i], nullptr, out, out, out_.width(), false, Activation::none, scale});
      }
    });
  }

 private:
  Rows in_, out_;
  int run_;
};

}  // namespace

std::unique_ptr<Op> make_merge(const Args& args) { return std::make_unique<Merge>(args); }
std::unique_ptr<Op> make_pool(const Args& args) { return std::make_unique<PoolRows>(args); }

}  // namespace tokenloom
