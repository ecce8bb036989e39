// Operations that fill a packed matrix.
#include "ops.h"

namespace tokenloom {
namespace {

constexpr int kMaxStride = 1 << 30;

// A strided view, in elements, of the record's "data".
Source parse_source(const Args& args, std::string_view name, int rows, int columns, int element_bytes) {
  const Args& view = args.record(name);
  Source source{nullptr, rows, columns, element_bytes, 0, 0, nullptr, 0, 0};
  source.row_stride = static_cast<size_t>(view.integer("row_stride", 0, kMaxStride)) * element_bytes;
  source.column_stride = static_cast<size_t>(view.integer("column_stride", 0, kMaxStride)) * element_bytes;
  const size_t extent = (rows - 1) * source.row_stride + (columns - 1) * source.column_stride + element_bytes;
  source.data = view.array<const uint8_t>("data", extent).data();
  return source;
}

size_t lane_bytes(int columns) { return sizeof(uint32_t) * kLanes * round_up(columns, kLanes); }

// Copies any "order" of the packed columns. Returns how many columns the source must have.
int parse_order(const Args& args, int columns, std::vector<int32_t>& order) {
  if (!args.has("order")) return columns;
  const auto given = args.array<const int32_t>("order", columns).first(columns);
  order.assign(given.begin(), given.end());
  const int last = *std::max_element(order.begin(), order.end());
  require(last >= 0 && last < kMaxSize, "order", "out of range");
  return last + 1;
}

// Copies float weights into a float matrix of the same type, or rounds them into a float16 or a quantised one.
class PackFloats final : public Op {
 public:
  explicit PackFloats(const Args& args) : to_(parse_matrix(args.record("to"), true)) {
    const int columns = parse_order(args, to_.columns, order_);
    from_.number = parse_number(args, "number");
    from_.values = parse_source(args, "from", to_.rows, columns, bytes_of(from_.number));
    from_.order = order_.empty() ? nullptr : order_.data();
    const auto is_entry = [&](int value, int entry) { return value + to_.centre == entry; };
    const bool roundable = to_.number == Number::f16 && to_.offset != Offset::minimum && !to_.has_sub_scales &&
                           to_.bits > 1 && !to_.e4m3 && !to_.levels &&
                           (!to_.has_table || std::equal(kRoundingTable, kRoundingTable + 16, to_.table, is_entry)) &&
                           (to_.offset == Offset::centre || to_.small_bits >= to_.bits);
    require(to_.bits ? roundable : to_.number == from_.number || to_.number == Number::f16, "to",
            "floats cannot be packed into this format");
  }

  void run(const Context& c) override {
    const WorkerScratch lanes = c.per_worker(lane_bytes(to_.columns + kLanes));
    c.pool.run(to_.tiles, [&](int tile, int worker) {
      (to_.bits ? c.kernels.pack_rounded : c.kernels.pack_floats)(from_, to_, tile, lanes.of<uint32_t>(worker));
    });
  }

 private:
  Matrix to_;
  FloatSource from_{};
  std::vector<int32_t> order_;
};

// Rearranges codes and their scales, unchanged.
class PackCodes final : public Op {
 public:
  explicit PackCodes(const Args& args) : to_(parse_matrix(args.record("to"), true)) {
    require(to_.bits != 0, "to", "not a quantised format");
    if (args.has("blocks")) {
      const int columns = args.integer("block_columns", 1);
      from_.block_bytes = args.integer("block_bytes", 1, 4096);
      blocks_ = to_.columns / columns;
      require(to_.columns % columns == 0 && int64_t{blocks_} * from_.block_bytes <= kMaxSize, "blocks",
              "do not fill the rows");
      from_.blocks = parse_source(args, "blocks", to_.rows, blocks_ * from_.block_bytes, 1);
      require(from_.blocks.column_stride == 1, "blocks", "must be contiguous");
    }
    from_.code_bits = args.integer("code_bits", to_.bits, 8);
    const int codes = parse_order(args, to_.columns, order_);
    from_.order = order_.empty() ? nullptr : order_.data();
    const bool coded = to_.coding != Coding::plain;
    require(!from_.order || !(coded || to_.e4m3), "order", "needs plain integer codes");
    from_.parity = args.flag("parity");

    const int groups = ceil_div(to_.columns, to_.group), blocks = ceil_div(to_.columns, to_.block);
    const int words = coded ? groups * kGroupings[to_.grouping].planes : ceil_div(codes * from_.code_bits, 32);
    from_.words = parse_field(args, "words", words, 4);
    from_.scales = parse_field(args, "scales", groups, bytes_of(to_.number));
    if (to_.offset != Offset::centre) {
      const int bytes = to_.offset == Offset::minimum ? bytes_of(to_.number) : 1;
      from_.offsets = parse_field(args, "offsets", groups, bytes);
    }
    if (to_.has_sub_scales) {
      from_.sub_scales = parse_field(args, "sub_scales", blocks, 1);
      if (to_.offset == Offset::minimum) from_.sub_minimums = parse_field(args, "sub_minimums", blocks, 1);
    }
  }

  void run(const Context& c) override {
    size_t bytes = lane_bytes(from_.blocks.columns / 4 + 3);
    for (const Source* s : {&from_.words, &from_.scales, &from_.offsets, &from_.sub_scales, &from_.sub_minimums}) {
      bytes += lane_bytes(s->columns);
    }
    const WorkerScratch lanes = c.per_worker(bytes);
    c.pool.run(to_.tiles,
               [&](int tile, int worker) { c.kernels.pack_codes(from_, to_, tile, lanes.of<uint32_t>(worker)); });
  }

 private:
  Source parse_field(const Args& args, std::string_view name, int columns, int element_bytes) {
    if (!blocks_) return parse_source(args, name, to_.rows, columns, element_bytes);
    const int words = args.record(name).integer("words", 1);
    const auto given = args.record(name).array<const Move>("moves", 1);
    require(int64_t{words} * blocks_ == columns && given.size() <= kMaxSize, name, "does not match the blocks");
    const std::vector<Move>& moves = moves_.emplace_back(given.begin(), given.end());
    for (const Move& move : moves) {
      require(move.word >= 0 && move.word < words && move.bit > -32 && move.bit < 8 * from_.block_bytes, name,
              "a move is outside its block");
    }
    return {nullptr, to_.rows, columns, element_bytes, 0, 0, moves.data(), static_cast<int>(moves.size()), words};
  }

  Matrix to_;
  CodeSources from_{};
  int blocks_ = 0;  // in a row
  std::vector<std::vector<Move>> moves_;
  std::vector<int32_t> order_;
};

}  // namespace

std::unique_ptr<Op> make_pack_codes(const Args& args) { return std::make_unique<PackCodes>(args); }
std::unique_ptr<Op> make_pack_floats(const Args& args) { return std::make_unique<PackFloats>(args); }

}  // namespace tokenloom
