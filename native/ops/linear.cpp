// Matrix multiplication of one input by a list of matrices, with bias, activation, gating and residual fused in.
#include <numeric>
#include <optional>

#include "ops.h"

namespace tokenloom {
namespace {

// Every strip of weights passes over one slab of tokens before the next slab starts, so the slab stays in L2.
constexpr size_t kSlabBytes = 640 * 1024;
constexpr int kMinSlabTokens = 132, kMaxSlabTokens = 264;  // fewer would unpack each panel too often
constexpr size_t kForecastBytes = 256 * 1024;              // half of a small L2

class Linear final : public Op {
 public:
  explicit Linear(const Args& args)
      : in_(args, "in"),
        out_(args, "out"),
        activation_(args.choice<Activation>("activation", {"none", "silu", "gelu_tanh", "gelu", "relu"})),
        gated_(args.flag("gated")) {
    int width = 0;
    for (const Args& part : args.list("parts")) {
      add_part(part, args.flag("exact"), width);
      width += parts_.back().matrix.rows;
      require(width <= 2 * kMaxSize, "parts", "too many rows");
    }
    require(!gated_ || (parts_.size() == 2 && parts_[0].matrix.rows == parts_[1].matrix.rows), "gated",
            "needs two matrices of one height");
    require(out_.width() == (gated_ ? width / 2 : width), "out", "does not match the matrices");
    if (args.has("residual")) residual_.emplace(args, "residual");
    require(!residual_ || residual_->width() == out_.width(), "residual", "not as wide as the output");
  }

  void run(const Context& c) override {
    const int tokens = in_.count(c.batch);
    require(out_.count(c.batch) == tokens && (!residual_ || residual_->count(c.batch) == tokens), "out",
            "has other rows than the input");
    if (!tokens) return;
    prepare(c, tokens);

    const int slab = slab_tokens(c, tokens), slabs = ceil_div(tokens, slab);
    const int strips = count_strips(c.pool, tokens);
    require(int64_t{strips} * slabs <= INT32_MAX / 2, "sequences", "too many tokens for one step");

    const size_t sums = static_cast<size_t>(slab) * kStripRows;
    const WorkerScratch scratch = c.per_worker(kPanelBytes + 2 * sums * sizeof(float));
    c.pool.run(strips * slabs, [&](int task, int worker) {
      const Strip strip = find_strip(c.pool, tokens, task % strips);
      const int token = task / strips * slab;
      compute(c.kernels, *strip.part, strip.tile, strip.tiles, token, std::min(slab, tokens - token),
              scratch.of<uint8_t>(worker));
    });
  }

  std::vector<Forecast> forecast(const Pool& pool) const override {
    std::vector<Forecast> forecasts;
    const int strips = count_strips(pool, 1);
    for (int worker = 0; worker < pool.threads(); ++worker) {
      const Strip strip = find_strip(pool, 1, std::min(pool.first_task(strips, worker), strips - 1));
      const auto start = [&](const Matrix& m) {
        return reinterpret_cast<uintptr_t>(m.data + strip.tile * m.tile_bytes);
      };
      const Matrix& m = strip.part->matrix;
      const size_t bytes = std::min(kForecastBytes, (m.tiles - strip.tile) * m.tile_bytes) / 2;
      forecasts.push_back({{start(m), gated_ ? start(parts_[1].matrix) : start(m) + bytes}, bytes});
    }
    return forecasts;
  }

 private:
  // One way of presenting the input. Parts with the same needs share it.
  struct Input {
    Operands operands;
    std::vector<int32_t> order;  // packed column i reads input order[i], or zero if that is negative

    const Multiplier& multiplier(const Kernels& k) const {
      return operands.kind == Operand::int8 ? k.integers : k.floats;
    }
  };

  struct Part {
    Matrix matrix;
    const float* bias;
    size_t input;
    int column;  // of its first output
  };

  struct Strip {
    const Part* part;
    int tile, tiles;
  };

  // One token is bound by memory, so narrower strips cost little, and they let the workers finish together.
  int strips_of(const Part& part, const Pool& pool, int tokens) const {
    const int tiles = part.matrix.tiles, strips = ceil_div(tiles, kStripTiles);
    return tokens == 1 && (gated_ || parts_.size() == 1) ? std::min(tiles, round_up(strips, pool.threads())) : strips;
  }

  int count_strips(const Pool& pool, int tokens) const {
    int strips = 0;
    for (const Part& part : std::span(parts_).first(gated_ ? 1 : parts_.size()))
      strips += strips_of(part, pool, tokens);
    return strips;
  }

  Strip find_strip(const Pool& pool, int tokens, int index) const {
    const Part* part = parts_.data();
    for (; index >= strips_of(*part, pool, tokens); ++part) index -= strips_of(*part, pool, tokens);
    const int tiles = part->matrix.tiles, strips = strips_of(*part, pool, tokens);
    const auto edge = [&](int64_t at) {
      return static_cast<int>(tokens == 1 ? at * tiles / strips : std::min<int64_t>(at * kStripTiles, tiles));
    };
    return {part, edge(index), edge(index + 1) - edge(index)};
  }

  void add_part(const Args& args, bool exact, int column) {
    const Matrix m = parse_matrix(args.record("matrix"), false);
    Input input{};
    Operands& o = input.operands;
    o.columns = m.columns;
    if (!exact && m.bits) {
      o.kind = Operand::int8;
      o.block = m.block;
      o.centre = m.centre;
      o.code_bits = m.value_bits;
    } else if (!exact && m.number == Number::bf16) {
      o.kind = Operand::bf16;
    }
    if (args.has("order")) {
      for (int32_t index : args.array<const int32_t>("order", m.columns).first(m.columns)) {
        require(index < in_.width(), "order", "out of range");
        input.order.push_back(index);
      }
    } else {
      require(m.columns == in_.width(), "matrix", "not as wide as the input");
    }
    const auto same = std::find_if(inputs_.begin(), inputs_.end(), [&](const Input& other) {
      const Operands& p = other.operands;
      return p.kind == o.kind && p.block == o.block && p.centre == o.centre && p.code_bits == o.code_bits &&
             other.order == input.order;
    });
    const size_t index = same - inputs_.begin();
    if (same == inputs_.end()) inputs_.push_back(std::move(input));
    parts_.push_back({m, args.optional_array<const float>("bias", m.rows), index, column});
  }

  void prepare(const Context& c, int tokens) {
    const auto bytes_for = [&](const Input& input) {
      return (round_up(tokens, input.multiplier(c.kernels).band(input.operands)) * input.operands.token_bytes + 63) /
             64 * 64;
    };
    size_t bytes = 0, longest_order = 0;
    for (Input& input : inputs_) {
      input.operands.tokens = tokens;
      input.operands.token_bytes = input.multiplier(c.kernels).token_bytes(input.operands);
      bytes += bytes_for(input);
      longest_order = std::max(longest_order, input.order.size());
    }
    uint8_t* next = c.shared.reserve(bytes);
    for (Input& input : inputs_) {
      input.operands.data = next;
      next += bytes_for(input);
    }
    const WorkerScratch reordered = c.per_worker(longest_order * sizeof(float));
    c.for_rows(tokens, band_multiple(c.kernels), [&](int token, int worker) {
      for (const Input& input : inputs_) {
        const float* row = in_[token];
        if (!input.order.empty()) {
          float* out = reordered.of<float>(worker);
          for (int32_t index : input.order) *out++ = index < 0 ? 0 : row[index];
          row = reordered.of<float>(worker);
        }
        input.multiplier(c.kernels).prepare(row, input.operands, token);
      }
    });
  }

  // A number of tokens that is whole bands of every input.
  int band_multiple(const Kernels& k) const {
    int multiple = 1;
    for (const Input& input : inputs_) multiple = std::lcm(multiple, input.multiplier(k).band(input.operands));
    return multiple;
  }

  int slab_tokens(const Context& c, int tokens) const {
    const int fit =
        std::clamp(static_cast<int>(kSlabBytes / inputs_[0].operands.token_bytes), kMinSlabTokens, kMaxSlabTokens);
    return round_up(ceil_div(tokens, ceil_div(tokens, fit)), band_multiple(c.kernels));
  }

  void compute(const Kernels& k, const Part& part, int tile, int tiles, int token, int tokens, uint8_t* scratch) const {
    const int row = tile * kLanes;
    const auto sum = [&](const Part& p, float* sums) {
      const Input& input = inputs_[p.input];
      input.multiplier(k).multiply(p.matrix, tile, tiles, input.operands, token, tokens, sums, scratch);
      return sums;
    };
    const auto bias = [&](const Part& p) { return p.bias ? p.bias + row : nullptr; };
    float* sums = reinterpret_cast<float*>(scratch + kPanelBytes);
    Epilogue e{};
    e.sums = sum(part, sums);
    e.bias = bias(part);
    if (gated_) {
      e.gate_sums = sum(parts_[1], sums + tokens * kStripRows);
      e.gate_bias = bias(parts_[1]);
    }
    if (residual_) e.residual = (*residual_)[token] + part.column + row;
    e.out = out_[token] + part.column + row;
    e.out_stride = out_.width();
    e.rows = std::min(tiles * kLanes, part.matrix.rows - row);
    e.tokens = tokens;
    e.activation = activation_;
    k.finish(e);
  }

  Rows in_, out_;
  std::optional<Rows> residual_;
  Activation activation_;
  bool gated_;  // activation(first matrix) * second matrix
  std::vector<Input> inputs_;
  std::vector<Part> parts_;
};

}  // namespace

std::unique_ptr<Op> make_linear(const Args& args) { return std::make_unique<Linear>(args); }

}  // namespace tokenloom
