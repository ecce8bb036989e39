// A product of every row.
#include "ops.h"
#include "product.h"

namespace tokenloom {
namespace {

class Linear final : public Op {
 public:
  explicit Linear(const Args& args)
      : in_(args, "in"), out_(args, "out"), residual_(out_.twin(args, "residual")), product_(args, in_.width()) {
    require(out_.width() == product_.width(), "out", "does not match the matrices");
  }

  void run(const Context& c) override {
    const int tokens = in_.count(c.batch);
    require(out_.count(c.batch) == tokens && (!residual_ || residual_->count(c.batch) == tokens), "out",
            "has other rows than the input");
    if (!tokens) return;
    product_.place(c.kernels, c.shared.reserve(product_.plan(c, tokens)));
    const WorkerScratch scratch = c.per_worker(product_.scratch_bytes());
    c.for_rows(tokens, product_.band(), [&](int token, int worker) {
      product_.prepare(c.kernels, in_[token], token, scratch.of<uint8_t>(worker));
    });
    c.pool.run(product_.tasks(), [&](int task, int worker) {
      product_.compute(c.kernels, task, out_[0], residual_ ? (*residual_)[0] : nullptr, scratch.of<uint8_t>(worker));
    });
  }

  std::vector<Forecast> forecast(const Pool& pool) override { return product_.forecast(pool); }

 private:
  Rows in_, out_;
  std::optional<Rows> residual_;
  Product product_;
};

}  // namespace

std::unique_ptr<Op> make_linear(const Args& args) { return std::make_unique<Linear>(args); }

}  // namespace tokenloom
