// Operations that treat each token's row on its own.
#include <cstring>

#include "ops.h"

namespace tokenloom {
namespace {

constexpr int kRowsPerTask = 16;

// Looks up each token, or its position, in a matrix.
class Embed final : public Op {
 public:
  explicit Embed(const Args& args)
      : out_(args, "out"),
        table_(parse_matrix(args.record("table"), false)),
        by_position_(args.flag("by_position")),
        add_(args.flag("add")) {
    require(out_.width() == table_.columns && !out_.wanted_only(), "out", "does not match the table");
  }

  void run(const Context& c) override {
    const int count = out_.count(c.batch);
    auto* indices = reinterpret_cast<int32_t*>(c.shared.reserve(count * sizeof(int32_t)));
    for (const Sequence& s : c.batch.sequences) {
      for (int i = 0; i < s.count; ++i) {
        const int index = by_position_ ? s.start + i : s.tokens[s.start + i];
        require(index >= 0 && index < table_.rows, "tokens", "an id or position is outside the table");
        indices[s.row + i] = index;
      }
    }
    c.for_rows(count, kRowsPerTask, [&](int row, int) { c.kernels.read_row(table_, indices[row], out_[row], add_); });
  }

 private:
  Rows out_;
  Matrix table_;
  bool by_position_, add_;
};

// RMS norm, or layer norm when centred.
class Norm final : public Op {
 public:
  explicit Norm(const Args& args)
      : in_(args, "in"),
        out_(args, "out"),
        weight_(args.array<const float>("weight", in_.width()).data()),
        bias_(args.optional_array<const float>("bias", in_.width())),
        epsilon_(static_cast<float>(args.real("epsilon", 0, 1e30))),
        centred_(args.flag("centred")) {
    require(in_.width() == out_.width(), "out", "not as wide as the input");
  }

  void run(const Context& c) override {
    require(in_.count(c.batch) == out_.count(c.batch), "out", "has other rows than the input");
    c.for_rows(in_.count(c.batch), kRowsPerTask, [&](int row, int) {
      c.kernels.normalise(in_[row], out_[row], in_.width(), weight_, bias_, epsilon_, centred_);
    });
  }

 private:
  Rows in_, out_;
  const float *weight_, *bias_;
  float epsilon_;
  bool centred_;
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

std::unique_ptr<Op> make_embed(const Args& args) { return std::make_unique<Embed>(args); }
std::unique_ptr<Op> make_norm(const Args& args) { return std::make_unique<Norm>(args); }
std::unique_ptr<Op> make_select(const Args& args) { return std::make_unique<Select>(args); }

}  // namespace tokenloom
