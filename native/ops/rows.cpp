// Operations that treat each token's row on its own.
#include <cstring>

#include "ops.h"
#include "product.h"

namespace tokenloom {
namespace {

constexpr int kRowsPerTask = 16;

// Looks up each token, its position or its segment in a matrix. Segment 1 starts at a sequence's "second_segment".
class Embed final : public Op {
 public:
  explicit Embed(const Args& args)
      : out_(args, "out"),
        table_(parse_matrix(args.record("table"), false)),
        by_position_(args.flag("by_position")),
        by_segment_(args.flag("by_segment")),
        add_(args.flag("add")) {
    require(out_.width() == table_.columns && !out_.wanted_only(), "out", "does not match the table");
  }

  void run(const Context& c) override {
    const int count = out_.count(c.batch);
    auto* indices = reinterpret_cast<int32_t*>(c.shared.reserve(count * sizeof(int32_t)));
    for (const Sequence& s : c.batch.sequences) {
      const int second = by_segment_ && s.args->has("second_segment") ? s.args->integer("second_segment", 0) : kMaxSize;
      for (int i = 0; i < s.count; ++i) {
        const int index = by_segment_ ? s.start + i >= second : by_position_ ? s.start + i : s.tokens[s.start + i];
        require(index >= 0 && index < table_.rows, "tokens", "an id or position is outside the table");
        indices[s.row + i] = index;
      }
    }
    c.for_rows(count, kRowsPerTask, [&](int row, int) { c.kernels.read_row(table_, indices[row], out_[row], add_); });
  }

 private:
  Rows out_;
  Matrix table_;
  bool by_position_, by_segment_, add_;
};

void require_rows(const Batch& batch, const Rows& out, std::initializer_list<const Rows*> others) {
  for (const Rows* other : others) {
    require(!other || other->count(batch) == out.count(batch), "out", "has other rows than the input");
  }
}

const Rows* present(const std::optional<Rows>& rows) { return rows ? &*rows : nullptr; }

// Of each row, or of each "run" of it. Runs may take turns with the norms that "groups" lists.
class Norm final : public Op {
 public:
  explicit Norm(const Args& args)
      : in_(args, "in"),
        out_(args, "out"),
        residual_(out_.twin(args, "residual")),
        run_(args.has("run") ? args.integer("run", 1) : in_.width()) {
    for (const Args& each : args.has("groups") ? std::span(args.list("groups")) : std::span(&args, 1))
      norms_.emplace_back(each, run_);
    require(!norms_.empty(), "groups", "none given");
    require(in_.width() == out_.width() && in_.width() % run_ == 0, "out", "not as wide as the input");
  }

  void run(const Context& c) override {
    require_rows(c.batch, out_, {&in_, present(residual_)});
    c.for_rows(in_.count(c.batch), kRowsPerTask, [&](int row, int) {
      float* out = out_[row];
      for (int i = 0, group = 0; i < in_.width(); i += run_, group = group + 1 < std::ssize(norms_) ? group + 1 : 0)
        norms_[group].apply(c.kernels, in_[row] + i, out + i);
      if (residual_) c.kernels.combine({out, nullptr, (*residual_)[row], out, in_.width(), false, Activation::none, 1});
    });
  }

 private:
  Rows in_, out_;
  std::optional<Rows> residual_;
  int run_;
  std::vector<Normaliser> norms_;
};

// (activation(in) * times + plus) * scale. If the input is narrower, each of its columns stands for a run.
class Combine final : public Op {
 public:
  explicit Combine(const Args& args)
      : in_(args, "in"),
        out_(args, "out"),
        times_(out_.twin(args, "times")),
        plus_(out_.twin(args, "plus")),
        activation_(parse_activation(args)),
        scale_(static_cast<float>(args.real("scale", -1e30, 1e30))) {
    require(out_.width() % in_.width() == 0, "out", "not a multiple of the input's width");
  }

  void run(const Context& c) override {
    constexpr int kPiece = 2048;  // a row of logits is worth sharing out
    require_rows(c.batch, out_, {&in_, present(times_), present(plus_)});
    const int run = out_.width() / in_.width(), length = run > 1 && in_.width() > 1 ? run : kPiece;
    const int pieces = ceil_div(out_.width(), length);
    require(int64_t{out_.count(c.batch)} * pieces <= kMaxSize, "sequences", "too many tokens for one step");
    c.for_rows(out_.count(c.batch) * pieces, kRowsPerTask, [&](int piece, int) {
      const int row = piece / pieces, at = piece % pieces * length;
      const auto of = [&](const std::optional<Rows>& rows) { return rows ? (*rows)[row] + at : nullptr; };
      c.kernels.combine({in_[row] + at / run, of(times_), of(plus_), out_[row] + at,
                         std::min(length, out_.width() - at), run > 1, activation_, scale_});
    });
  }

 private:
  Rows in_, out_;
  std::optional<Rows> times_, plus_;
  Activation activation_;
  float scale_;
};

// Keeps every value from "low" to "high". NaN stays.
class Clamp final : public Op {
 public:
  explicit Clamp(const Args& args)
      : in_(args, "in"),
        out_(args, "out"),
        low_(static_cast<float>(args.real("low", -1e38, 1e38))),
        high_(static_cast<float>(args.real("high", -1e38, 1e38))) {
    require(in_.width() == out_.width(), "out", "not as wide as the input");
    require(low_ <= high_, "high", "below the low bound");
  }

  void run(const Context& c) override {
    require_rows(c.batch, out_, {&in_});
    c.for_rows(in_.count(c.batch), kRowsPerTask, [&](int row, int) {
      std::transform(in_[row], in_[row] + in_.width(), out_[row], [low = low_, high = high_](float x) {
        x = x < low ? low : x;
        return x > high ? high : x;
      });
    });
  }

 private:
  Rows in_, out_;
  float low_, high_;
};

// Copies the columns from "start" on, or those that "order" lists. A negative one leaves the output's as it is.
class Columns final : public Op {
 public:
  explicit Columns(const Args& args)
      : in_(args, "in"),
        out_(args, "out"),
        start_(args.has("order") ? 0 : args.integer("start", 0, in_.width() - out_.width())) {
    if (!args.has("order")) return;
    for (int32_t column : args.array<const int32_t>("order", out_.width()).first(out_.width())) {
      require(column < in_.width(), "order", "out of range");
      order_.push_back(column);
    }
  }

  void run(const Context& c) override {
    require_rows(c.batch, out_, {&in_});
    c.for_rows(in_.count(c.batch), kRowsPerTask, [&](int row, int) {
      const float* in = in_[row];
      float* out = out_[row];
      if (order_.empty()) std::memmove(out, in + start_, sizeof(float) * out_.width());
      for (size_t i = 0; i < order_.size(); ++i) {
        if (order_[i] >= 0) out[i] = in[order_[i]];
      }
    });
  }

 private:
  Rows in_, out_;
  int start_;
  std::vector<int32_t> order_;
};

// Keeps the rows whose logits are wanted.
class Select final : public Op {
 public:
  explicit Select(const Args& args) : in_(args, "in"), out_(args, "out") {
    require(in_.width() == out_.width() && !in_.wanted_only() && out_.wanted_only(), "out", "does not match the input");
  }

  void run(const Context& c) override {
    in_.count(c.batch);
    out_.count(c.batch);
    for (const Sequence& s : c.batch.sequences) {
      if (!s.wanted) continue;
      std::memmove(out_[s.wanted_row], in_[s.row + s.count - s.wanted], sizeof(float) * s.wanted * in_.width());
    }
  }

 private:
  Rows in_, out_;
};

}  // namespace

std::unique_ptr<Op> make_clamp(const Args& args) { return std::make_unique<Clamp>(args); }
std::unique_ptr<Op> make_columns(const Args& args) { return std::make_unique<Columns>(args); }
std::unique_ptr<Op> make_combine(const Args& args) { return std::make_unique<Combine>(args); }
std::unique_ptr<Op> make_embed(const Args& args) { return std::make_unique<Embed>(args); }
std::unique_ptr<Op> make_norm(const Args& args) { return std::make_unique<Norm>(args); }
std::unique_ptr<Op> make_select(const Args& args) { return std::make_unique<Select>(args); }

}  // namespace tokenloom
