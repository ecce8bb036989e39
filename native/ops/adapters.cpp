// Adds each sequence's LoRA adapter to a product's output. Rows are grouped by adapter, so each is read once.
#include "ops.h"
#include "product.h"

namespace tokenloom {
namespace {

constexpr int kRowsPerTask = 16;

class Adapters final : public Op {
 public:
  explicit Adapters(const Args& args) : in_(args, "in"), out_(args, "out") {
    require(in_.wanted_only() == out_.wanted_only(), "out", "has other rows than the input");
    for (const Args& each : args.list("updates")) {
      Product a(each.record("a"), in_.width()), b(each.record("b"), a.width());
      const int adapter = each.integer("adapter", 0), start = each.integer("start", 0, out_.width() - b.width());
      for (const Update& other : updates_) {
        require(other.adapter != adapter || other.start + other.b.width() <= start, "updates", "overlap");
      }
      updates_.push_back({std::move(a), std::move(b), adapter, start});
    }
  }

  void run(const Context& c) override {
    in_.count(c.batch);
    out_.count(c.batch);
    const size_t floats = group(c);
    if (busy_.empty()) return;
    const size_t operand_bytes = std::max(first_.operand_bytes(), second_.operand_bytes());
    uint8_t* const operands = c.shared.reserve(operand_bytes + sizeof(float) * floats);
    float* const results = reinterpret_cast<float*>(operands + operand_bytes);
    const auto inner = [&](const Busy& e, size_t i) { return results + e.results + i * e.update->a.width(); };
    const auto added = [&](const Busy& e, size_t i) { return inner(e, e.count) + i * e.update->b.width(); };
    first_.run(
        c, operands, [&](int busy, int i) { return in_[rows_[busy_[busy].first + i].row]; },
        [&](int busy) { return inner(busy_[busy], 0); });
    second_.run(
        c, operands, [&](int busy, int i) { return inner(busy_[busy], i); },
        [&](int busy) { return added(busy_[busy], 0); });
    c.for_rows(static_cast<int>(rows_.size()), kRowsPerTask, [&](int index, int) {
      const Busy& e = busy_[rows_[index].busy];
      float* const out = out_[rows_[index].row] + e.update->start;
      c.kernels.combine({added(e, index - e.first), nullptr, out, out, e.update->b.width(), false, Activation::none, 1});
    });
  }

 private:
  // Adds b(a(x)) to the outputs from `start` on.
  struct Update {
    Product a, b;
    int adapter, start;
  };

  // An update that some rows of this step take.
  struct Busy {
    const Update* update;
    int first, count;  // its run of `rows_`
    size_t results;    // the floats before its own
  };

  struct Row {
    int row, busy;
  };

  // Returns the floats that the results take.
  size_t group(const Context& c) {
    busy_.clear();
    rows_.clear();
    first_.clear();
    second_.clear();
    size_t floats = 0;
    for (Update& update : updates_) {
      const int first = static_cast<int>(rows_.size()), busy = static_cast<int>(busy_.size());
      for (const Sequence& s : c.batch.sequences) {
        if (s.adapter != update.adapter) continue;
        const auto [row, count] = in_.wanted_only() ? std::pair(s.wanted_row, s.wanted) : std::pair(s.row, s.count);
        for (int i = 0; i < count; ++i) rows_.push_back({row + i, busy});
      }
      require(rows_.size() <= kMaxSize, "sequences", "too many tokens for one step");
      if (const int count = static_cast<int>(rows_.size()) - first) {
        busy_.push_back({&update, first, count, floats});
        first_.add(c, update.a, count);
        second_.add(c, update.b, count);
        floats += static_cast<size_t>(count) * (update.a.width() + update.b.width());
      }
    }
    return floats;
  }

  Rows in_, out_;
  std::vector<Update> updates_;
  std::vector<Busy> busy_;
  std::vector<Row> rows_;
  ProductGroup first_, second_;
};

}  // namespace

std::unique_ptr<Op> make_adapters(const Args& args) { return std::make_unique<Adapters>(args); }

}  // namespace tokenloom
