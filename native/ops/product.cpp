#include "product.h"

#include <numeric>

#include "outliers.h"

namespace tokenloom {
namespace {

// Every strip of weights passes over one slab of tokens before the next slab starts, so the slab stays in L2.
constexpr size_t kSlabBytes = 640 * 1024;
constexpr int kMinSlabTokens = 132, kMaxSlabTokens = 264;  // fewer would unpack each panel too often
constexpr size_t kForecastBytes = 256 * 1024;              // half of a small L2

// Gives memory work while a lone token is prepared. The kernels prefetch only what lies beyond these bytes.
void fetch_first_strip(const Matrix& m) {
  const uintptr_t strip = reinterpret_cast<uintptr_t>(m.data);
  for (size_t at = 0; at < kStreamAhead; at += 64) {
    for (int r = 0; r < kStripTiles; ++r)
      __builtin_prefetch(reinterpret_cast<const void*>(strip + r * m.tile_bytes + at), 0, 2);
  }
}

// An odd number of cache lines apart, so that a token's outliers do not all fall in one set of the cache.
size_t outlier_stride(int tokens) { return tokens < 64 ? tokens : round_up(tokens, 16) | 16; }

}  // namespace

Activation parse_activation(const Args& args) {
  return args.choice<Activation>(
      "activation", {"none", "silu", "gelu_tanh", "gelu", "relu", "gelu_quick", "sigmoid", "tanh", "relu2"});
}

Product::Product(const Args& args, int in_width)
    : activation_(parse_activation(args)), gated_(args.flag("gated")), limit_(args.optional_real("limit", 0)) {
  require(!args.list("parts").empty(), "parts", "none given");
  for (const Args& part : args.list("parts")) {
    add_part(part, args.flag("exact"), in_width);
    width_ += parts_.back().matrix.rows;
    require(width_ <= 2 * kMaxSize, "parts", "too many rows");
  }
  require(!gated_ || (parts_.size() == 2 && parts_[0].matrix.rows == parts_[1].matrix.rows), "gated",
          "needs two matrices of one height");
  require(gated_ || !limit_, "limit", "needs gating");
  if (gated_) width_ /= 2;
}

void Product::add_part(const Args& args, bool exact, int in_width) {
  const Matrix m = parse_matrix(args.record("matrix"), false);
  Input input{};
  Operands& o = input.operands;
  o.columns = m.columns;
  if (!exact && m.bits && !m.e4m3) {
    o.kind = Operand::int8;
    o.block = m.has_sub_scales ? kGroupBlock : m.block;
    o.sub_block = m.has_sub_scales ? m.block : 0;
    if (m.coding != Coding::plain) o.unpacking = m.bits > 1 ? Unpacking::small_codebook : Unpacking::slow;
    o.centre = m.centre;
    o.code_bits = m.value_bits;
    o.small_pairs = m.small_pairs;
    input.group = m.group;
  } else if (!exact && !m.bits && m.number == Number::bf16) {
    o.kind = Operand::bf16;
  }
  if (args.has("order")) {
    for (int32_t index : args.array<const int32_t>("order", m.columns).first(m.columns)) {
      require(index < in_width, "order", "out of range");
      input.order.push_back(index);
    }
  } else {
    require(m.columns == in_width, "matrix", "not as wide as the input");
  }
  widest_input_ = std::max(widest_input_, m.columns);
  const auto same = std::find_if(inputs_.begin(), inputs_.end(), [&](const Input& other) {
    const Operands& p = other.operands;
    return p.kind == o.kind && p.block == o.block && p.sub_block == o.sub_block && p.centre == o.centre &&
           p.code_bits == o.code_bits && p.unpacking == o.unpacking && p.small_pairs == o.small_pairs &&
           other.group == input.group && other.order == input.order;
  });
  const size_t index = same - inputs_.begin();
  if (same == inputs_.end()) inputs_.push_back(std::move(input));
  parts_.push_back({m, args.optional_array<const float>("bias", m.rows), index, width_});
}

// One token is bound by memory, so narrower strips cost little, and they let the workers finish together.
void Product::divide(int threads, int tokens) {
  const bool narrow = tokens == 1 && (gated_ || parts_.size() == 1);
  tokens_ = tokens;
  strips_ = 0;
  for (Part& part : std::span(parts_).first(gated_ ? 1 : parts_.size())) {
    const int tiles = part.matrix.tiles, strips = ceil_div(tiles, kStripTiles);
    part.strips = narrow ? std::min(tiles, round_up(strips, threads)) : strips;
    strips_ += part.strips;
  }
}

Product::Strip Product::find_strip(int index) const {
  const Part* part = parts_.data();
  for (; index >= part->strips; ++part) index -= part->strips;
  const int tiles = part->matrix.tiles;
  if (part->strips == ceil_div(tiles, kStripTiles)) {
    return {part, index * kStripTiles, std::min(kStripTiles, tiles - index * kStripTiles)};
  }
  const auto edge = [&](int64_t at) { return static_cast<int>(at * tiles / part->strips); };
  return {part, edge(index), edge(index + 1) - edge(index)};
}

std::vector<Forecast> Product::forecast(const Pool& pool) {
  std::vector<Forecast> forecasts;
  divide(pool.threads(), 1);
  for (int worker = 0; worker < pool.threads(); ++worker) {
    const Strip strip = find_strip(std::min(pool.first_task(strips_, worker), strips_ - 1));
    const auto start = [&](const Matrix& m) { return reinterpret_cast<uintptr_t>(m.data + strip.tile * m.tile_bytes); };
    const Matrix& m = strip.part->matrix;
    const size_t bytes = std::min(kForecastBytes, (m.tiles - strip.tile) * m.tile_bytes) / 2;
    forecasts.push_back({{start(m), gated_ ? start(parts_[1].matrix) : start(m) + bytes}, bytes});
  }
  return forecasts;
}

size_t Product::Input::operand_bytes(const Kernels& k) const {
  return (round_up(operands.tokens, multiplier(k).band(operands)) * operands.token_bytes + 63) / 64 * 64;
}

size_t Product::Input::bytes(const Kernels& k) const {
  const size_t each = rounded() ? sizeof(int32_t) + sizeof(Outlier) * most_outliers(operands.columns) : 0;
  return operand_bytes(k) + (each * outlier_stride(operands.tokens) + 63) / 64 * 64;
}

size_t Product::plan(const Context& c, int tokens) {
  size_t bytes = 0;
  band_ = 1;
  for (Input& input : inputs_) {
    input.operands.tokens = tokens;
    input.operands.token_bytes = input.multiplier(c.kernels).token_bytes(input.operands);
    bytes += input.bytes(c.kernels);
    band_ = std::lcm(band_, input.multiplier(c.kernels).band(input.operands));
  }
  const int fit =
      std::clamp(static_cast<int>(kSlabBytes / inputs_[0].operands.token_bytes), kMinSlabTokens, kMaxSlabTokens);
  slab_ = round_up(ceil_div(tokens, ceil_div(tokens, fit)), band_);
  divide(c.pool.threads(), tokens);
  require(int64_t{strips_} * ceil_div(tokens, slab_) <= INT32_MAX / 2, "sequences", "too many tokens for one step");
  return bytes;
}

void Product::place(const Kernels& k, uint8_t* operands) {
  for (Input& input : inputs_) {
    input.operands.data = operands;
    if (input.rounded()) {
      int32_t* const counts = reinterpret_cast<int32_t*>(operands + input.operand_bytes(k));
      input.outliers = {counts, reinterpret_cast<Outlier*>(counts + tokens_), outlier_stride(tokens_)};
    }
    operands += input.bytes(k);
  }
}

size_t Product::scratch_bytes() const {
  return std::max(kPanelBytes + 2 * sizeof(float) * slab_ * kStripRows,
                  sizeof(float) * round_up(widest_input_, kLanes) + split_scratch_bytes(widest_input_));
}

void Product::prepare(const Kernels& k, const float* row, int token, uint8_t* scratch) const {
  if (tokens_ == 1) fetch_first_strip(parts_[0].matrix);
  float* const reordered = reinterpret_cast<float*>(scratch);
  scratch += sizeof(float) * round_up(widest_input_, kLanes);
  for (const Input& input : inputs_) {
    float* out = reordered;
    for (int32_t index : input.order) *out++ = index < 0 ? 0 : row[index];
    const float* values = input.order.empty() ? row : reordered;
    if (input.rounded()) {
      const SplitRow split = split_outliers(k, values, input.operands.columns, scratch);
      values = split.rest;
      input.outliers.counts[token] = split.count;
      for (int i = 0; i < split.count; ++i) {
        Outlier& each = input.outliers.ranks[i * input.outliers.stride + token] = split.outliers[i];
        if (input.group) each.group = each.column / input.group;
      }
    }
    input.multiplier(k).prepare(values, input.operands, token);
  }
}

void Product::compute(const Kernels& k, int task, float* out, const float* residual, uint8_t* scratch) const {
  const int slab = task < strips_ ? 0 : task / strips_;  // decoding is spared a division
  compute(k, find_strip(task - slab * strips_), slab, out, residual, scratch);
}

void Product::compute_tiles(const Kernels& k, int tile, int tiles, float* out, const float* residual,
                            uint8_t* scratch) const {
  for (int slab = 0; slab * slab_ < tokens_; ++slab)
    compute(k, {&parts_[0], tile, tiles}, slab, out, residual, scratch);
}

void Product::compute(const Kernels& k, Strip strip, int slab, float* out, const float* residual,
                      uint8_t* scratch) const {
  const Part& part = *strip.part;
  const int token = slab * slab_, tokens = std::min(slab_, tokens_ - token), row = strip.tile * kLanes;
  const auto sum = [&](const Part& p, float* sums) {
    const Input& input = inputs_[p.input];
    input.multiplier(k).multiply(p.matrix, strip.tile, strip.tiles, input.operands, token, tokens, sums, scratch);
    if (const Outliers& o = input.outliers; input.rounded() && (tokens > 1 || o.counts[token])) {
      const Outliers own{o.counts + token, o.ranks + token, o.stride};
      k.add_outliers(p.matrix, strip.tile, strip.tiles, own, tokens, sums, scratch);
    }
    if (p.matrix.factor != 1) {
      for (float* row = sums; row < sums + tokens * kStripRows; row += kStripRows)
        k.combine({row, nullptr, nullptr, row, strip.tiles * kLanes, false, Activation::none, p.matrix.factor});
    }
    return sums;
  };
  const auto bias = [&](const Part& p) { return p.bias ? p.bias + row : nullptr; };
  float* sums = reinterpret_cast<float*>(scratch + kPanelBytes);
  const size_t at = static_cast<size_t>(token) * width_ + part.column + row;
  Epilogue e{};
  e.sums = sum(part, sums);
  e.bias = bias(part);
  if (gated_) {
    e.gate_sums = sum(parts_[1], sums + tokens * kStripRows);
    e.gate_bias = bias(parts_[1]);
  }
  if (residual) e.residual = residual + at;
  e.out = out + at;
  e.out_stride = width_;
  e.rows = std::min(strip.tiles * kLanes, part.matrix.rows - row);
  e.tokens = tokens;
  e.activation = activation_;
  e.limit = limit_;
  k.finish(e);
}

}  // namespace tokenloom
