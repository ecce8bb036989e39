// A product for each head, of the first "columns" of that head's part of a row. The outputs lie side by side.
#include <cstring>

#include "ops.h"
#include "product.h"

namespace tokenloom {
namespace {

class PerHead final : public Op {
 public:
  explicit PerHead(const Args& args) : in_(args, "in"), out_(args, "out") {
    const int heads = static_cast<int>(args.list("heads").size());
    require(heads && in_.width() % heads == 0, "heads", "do not divide the input");
    in_stride_ = in_.width() / heads;
    for (const Args& each : args.list("heads")) {
      products_.emplace_back(each, args.integer("columns", 1, in_stride_));
      require(int64_t{products_.back().width()} * heads == out_.width(), "out", "does not match the heads");
    }
  }

  // A head is one task, and all of its work stays in its worker's scratch.
  void run(const Context& c) override {
    const int tokens = in_.count(c.batch);
    require(out_.count(c.batch) == tokens, "out", "has other rows than the input");
    if (!tokens) return;
    const size_t width = products_[0].width(), result_bytes = (sizeof(float) * tokens * width + 63) / 64 * 64;
    size_t operand_bytes = 0, scratch_bytes = 0;
    for (Product& product : products_) {
      operand_bytes = std::max(operand_bytes, product.plan(c, tokens));
      scratch_bytes = std::max(scratch_bytes, product.scratch_bytes());
    }
    const WorkerScratch memory = c.per_worker(result_bytes + operand_bytes + scratch_bytes);
    c.pool.run(static_cast<int>(products_.size()), [&](int head, int worker) {
      Product& product = products_[head];
      float* const results = memory.of<float>(worker);
      uint8_t *const operands = memory.of<uint8_t>(worker) + result_bytes, *const scratch = operands + operand_bytes;
      product.place(c.kernels, operands);
      for (int row = 0; row < tokens; ++row) product.prepare(c.kernels, in_[row] + head * in_stride_, row, scratch);
      for (int task = 0; task < product.tasks(); ++task) product.compute(c.kernels, task, results, nullptr, scratch);
      for (int row = 0; row < tokens; ++row)
        std::memcpy(out_[row] + head * width, results + row * width, sizeof(float) * width);
    });
  }

 private:
  Rows in_, out_;
  int in_stride_;
  std::vector<Product> products_;
};

}  // namespace

std::unique_ptr<Op> make_per_head(const Args& args) { return std::make_unique<PerHead>(args); }

}  // namespace tokenloom
