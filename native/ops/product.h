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

Activation parse_activation(const Args& args);

}  // namespace tokenloom
