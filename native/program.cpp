#include "program.h"

#include "float_mode.h"
#include "ops/ops.h"

namespace tokenloom {

namespace {

std::span<const int32_t> read_blocks(const Args& args, int end) {
  const auto blocks = args.array<const int32_t>("blocks");
  require(blocks.size() % 2 == 0 && std::is_sorted(blocks.begin(), blocks.end()), "blocks", "not in order");
  require(blocks.empty() || (blocks.front() >= 0 && blocks.back() <= end), "blocks", "cut by the end of the step");
  return blocks;
}

}  // namespace

Batch::Batch(const Args& step) {
  if (!step.has("sequences")) return;
  for (const Args& args : step.list("sequences")) {
    Sequence s{};
    s.args = &args;
    s.start = args.integer("start", 0, kMaxSize - 1);
    s.count = args.integer("count", 1, kMaxSize - std::max(s.start, tokens));
    s.wanted = args.integer("wanted", 0, s.count);
    s.tokens = args.array<const int32_t>("tokens", s.start + s.count);
    s.pages = args.array<const int32_t>("pages", ceil_div(s.start + s.count, kPageTokens));
    if (args.has("window_pages")) s.window_pages = args.array<const int32_t>("window_pages");
    if (args.has("state_after")) {
      s.state_from = args.integer("state_from", s.start ? 0 : -1);
      s.state_to = args.integer("state_to", 0);
      s.state_after = args.integer("state_after", 1, s.count);
    }
    s.adapter = args.has("adapter") ? args.integer("adapter", 0) : -1;
    if (args.has("blocks")) s.blocks = read_blocks(args, s.start + s.count);
    if (args.has("positions")) s.positions = args.array<const int32_t>("positions", size_t{kAxes} * s.count);
    if (args.has("insets")) s.insets = args.list("insets");
    s.tap = args.has("tap") ? args.integer("tap", 0) : -1;
    s.row = tokens;
    s.wanted_row = wanted;
    tokens += s.count;
    wanted += s.wanted;
    sequences.push_back(s);
  }
}

const Sequence& Batch::owner(int row) const {
  return std::upper_bound(sequences.begin(), sequences.end(), row,
                          [](int r, const Sequence& s) { return r < s.row; })[-1];
}

Rows::Rows(const Args& args, std::string_view name) {
  const Args& rows = args.record(name);
  data_ = rows.array<float>("data");
  width_ = rows.integer("width", 1);
  wanted_only_ = rows.flag("wanted_only");
}

std::optional<Rows> Rows::twin(const Args& args, std::string_view name) const {
  if (!args.has(name)) return {};
  const Rows other(args, name);
  require(other.width_ == width_, name, "not as wide as the output");
  return other;
}

int Rows::count(const Batch& batch) const {
  const int count = wanted_only_ ? batch.wanted : batch.tokens;
  require(static_cast<size_t>(count) * width_ <= data_.size(), "sequences", "more rows than the buffers hold");
  return count;
}

uint8_t* Scratch::reserve(size_t bytes) {
  if (bytes > bytes_) {
    memory_.reset();
    bytes_ = 0;
    memory_.reset(new uint8_t[bytes + 63]);
    bytes_ = bytes;
  }
  return memory_.get() + (-reinterpret_cast<uintptr_t>(memory_.get()) & 63);
}

void Program::add(const std::string& name, const Args& args) {
  static constexpr std::pair<std::string_view, std::unique_ptr<Op> (*)(const Args&)> kOps[] = {
      {"angles", make_angles},
      {"attention", make_attention},
      {"per_head", make_per_head},
      {"embed", make_embed},
      {"linear", make_linear},
      {"ngram_gate", make_ngram_gate},
      {"norm", make_norm},
      {"adapters", make_adapters},
      {"pack_codes", make_pack_codes},
      {"pack_floats", make_pack_floats},
      {"powers", make_powers},
      {"read_memory", make_read_memory},
      {"sample", make_sample},
      {"select", make_select},
      {"exercise", make_exercise},
      {"columns", make_columns},
      {"combine", make_combine},
      {"delta", make_delta},
      {"experts", make_experts},
      {"mamba2", make_mamba2},
      {"short_conv", make_short_conv},
      {"clamp", make_clamp},
      {"merge", make_merge},
      {"pool", make_pool},
      {"port", make_port},
  };
  const auto reserved = pool_->reserve();
  const FloatMode mode;
  for (const auto& [known, make] : kOps) {
    if (known != name) continue;
    std::unique_ptr<Op> op = make(args);
    if (auto forecast = op->forecast(*pool_); !forecast.empty()) forecasts_.push_back(std::move(forecast));
    return entries_.push_back({std::move(op), forecasts_.size()});
  }
  refuse(name, "unknown operation");
}

void Program::run(const Args& step) {
  const Batch batch(step);
  const auto reserved = pool_->reserve();
  const FloatMode mode;
  const Context context{kernels_, *pool_, batch, shared_, private_};
  int64_t* tasks = step.optional_array<int64_t>("tasks", entries_.size());
  for (size_t i = 0; i < entries_.size(); ++i) {
    const auto& [op, next] = entries_[i];
    if (!forecasts_.empty()) pool_->foresee(forecasts_[next < forecasts_.size() ? next : 0]);
    const int64_t before = pool_->tasks();
    op->run(context);
    if (tasks) tasks[i] = pool_->tasks() - before;
  }
}

}  // namespace tokenloom
