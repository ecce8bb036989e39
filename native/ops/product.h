// One input multiplied by a list of matrices, with bias, activation, gating and residual fused in.
#pragma once

#include "program.h"

namespace tokenloom {

// In each step: `plan`, `place`, `prepare` every token, then `compute` every task.
class Product {
 public:
  Product(const Args& args, int in_width);

  int width() const { return width_; }
  std::vector<Forecast> forecast(const Pool& pool);  // undoes `plan`

  size_t plan(const Context& c, int tokens);  // returns the bytes that its operands take, a multiple of 64
  void place(const Kernels& k, uint8_t* operands);
  int band() const { return band_; }  // tokens that one thread should prepare together
  int tasks() const { return strips_ * ceil_div(tokens_, slab_); }
  size_t scratch_bytes() const;  // for either of the next two

  void prepare(const Kernels& k, const float* row, int token, uint8_t* scratch) const;
  void compute(const Kernels& k, int task, float* out, const float* residual, uint8_t* scratch) const;
  // In place of the tasks: up to a strip of the first matrix, for every token.
  void compute_tiles(const Kernels& k, int tile, int tiles, float* out, const float* residual, uint8_t* scratch) const;

 private:
  // One way of presenting the input. Parts with the same needs share it.
  struct Input {
    Operands operands;
    std::vector<int32_t> order;  // packed column i reads input order[i], or zero if that is negative
    int group;                   // of its matrices, or 0
    Outliers outliers;           // if it is rounded

    const Multiplier& multiplier(const Kernels& k) const {
      return operands.kind == Operand::int8 ? k.integers : k.floats;
    }
    bool rounded() const { return operands.kind != Operand::f32; }
    size_t operand_bytes(const Kernels& k) const;
    size_t bytes(const Kernels& k) const;  // with the outliers, which follow
  };

  struct Part {
    Matrix matrix;
    const float* bias;
    size_t input;
    int column;  // of its first output
    int strips = 0;
  };

  struct Strip {
    const Part* part;
    int tile, tiles;
  };

  void add_part(const Args& args, bool exact, int in_width);
  void divide(int threads, int tokens);  // into strips
  Strip find_strip(int index) const;
  void compute(const Kernels& k, Strip strip, int slab, float* out, const float* residual, uint8_t* scratch) const;

  Activation activation_;
  bool gated_;  // activation(first matrix) * second matrix
  float limit_;
  int width_ = 0;
  int widest_input_ = 0;
  std::vector<Input> inputs_;
  std::vector<Part> parts_;
  int tokens_ = 0, band_ = 1, slab_ = 1, strips_ = 0;
};

// Products that each have their own tokens, such as experts. The workers share the tasks of them all.
class ProductGroup {
 public:
  void clear() {
    members_.clear();
    operand_bytes_ = scratch_bytes_ = 0;
  }

  void add(const Context& c, Product& product, int tokens) {
    members_.push_back({&product, tokens, operand_bytes_});
    operand_bytes_ += product.plan(c, tokens);
    scratch_bytes_ = std::max(scratch_bytes_, product.scratch_bytes());
  }

  size_t operand_bytes() const { return operand_bytes_; }

  // Multiplies each `row(member, token)`, into consecutive rows from `out(member)`. Members count in the order added.
  template <class Row, class Out>
  void run(const Context& c, uint8_t* operands, Row row, Out out) {
    for (const Member& m : members_) m.product->place(c.kernels, operands + m.offset);
    for_tasks(
        c, [](const Member& m) { return ceil_div(m.tokens, m.product->band()); },
        [&](int member, int band, uint8_t* scratch) {
          const auto& [product, tokens, offset] = members_[member];
          for (int i = band * product->band(); i < std::min(tokens, (band + 1) * product->band()); ++i) {
            product->prepare(c.kernels, row(member, i), i, scratch);
          }
        });
    for_tasks(
        c, [](const Member& m) { return m.product->tasks(); },
        [&](int member, int task, uint8_t* scratch) {
          members_[member].product->compute(c.kernels, task, out(member), nullptr, scratch);
        });
  }

 private:
  struct Member {
    Product* product;
    int tokens;
    size_t offset;  // of its operands
  };

  struct Task {
    int member, index;
  };

  template <class Count, class Each>
  void for_tasks(const Context& c, Count count, Each each) {
    tasks_.clear();
    for (int member = 0; member < std::ssize(members_); ++member) {
      for (int index = 0, end = count(members_[member]); index < end; ++index) tasks_.push_back({member, index});
    }
    require(tasks_.size() <= INT32_MAX / 2, "sequences", "too many tokens for one step");
    const WorkerScratch scratch = c.per_worker(scratch_bytes_);
    c.pool.run(static_cast<int>(tasks_.size()), [&](int task, int worker) {
      each(tasks_[task].member, tasks_[task].index, scratch.of<uint8_t>(worker));
    });
  }

  std::vector<Member> members_;
  std::vector<Task> tasks_;
  size_t operand_bytes_ = 0, scratch_bytes_ = 0;
};

Activation parse_activation(const Args& args);

}  // namespace tokenloom
