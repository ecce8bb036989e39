#include "matrix.h"

#include <algorithm>

namespace tokenloom {
namespace {

void parse_codes(const Args& args, Matrix& m) {
  require(m.bits != 1 && m.bits != 7, "bits", "must be 2, 3, 4, 5, 6 or 8");
  m.group = args.integer("group", kLanes);
  require(m.group % kLanes == 0, "group", "must be a multiple of 16");
  m.offset = args.choice<Offset>("offset", {"centre", "zero_point", "minimum"});
  m.has_sub_scales = args.has("sub_block");
  m.has_table = args.has("table");

  m.block = kMaxBlock;
  if (m.has_sub_scales) {
    m.block = args.integer("sub_block", kLanes, kGroupBlock);
  } else if (m.group < m.columns) {
    while (m.group % m.block) m.block /= 2;
  }

  if (m.has_sub_scales || m.offset == Offset::zero_point) {
    m.small_bits = args.integer("small_bits", 4, 8);
    require(m.has_sub_scales || m.small_bits % 4 == 0, "small_bits", "must be 4 or 8");
  }
  if (m.has_table) {
    require(m.bits == 4 && m.offset == Offset::centre, "table", "needs 4-bit codes and no offset");
    const auto table = args.array<const int8_t>("table", 16).first(16);
    m.value_bits =
        std::all_of(table.begin(), table.end(), [](int value) { return value >= -32 && value < 32; }) ? 6 : 8;
    for (int i = 0; i < 16; ++i) m.table[i] = static_cast<uint8_t>(table[i] + (1 << (m.value_bits - 1)));
  }
}

int find_grouping(const Matrix& m) {
  const Grouping* found = std::find_if(std::begin(kGroupings), std::end(kGroupings), [&](const Grouping& g) {
    return g.bits == m.bits && g.value_bits == m.value_bits && g.sub_block == m.block && g.small_bits == m.small_bits &&
           g.offset == m.offset;
  });
  require(found != std::end(kGroupings) && m.group == kGroupColumns && m.number == Number::f16, "sub_block",
          "no kernel has this format");
  require(m.columns % kGroupColumns == 0, "columns", "must be whole groups");
  return static_cast<int>(found - kGroupings);
}

void derive_headers(Matrix& m) {
  m.blocks_per_group = ceil_div(m.group, m.block);
  if (!m.has_table) m.value_bits = m.bits;
  m.centre = m.offset == Offset::centre ? 1 << (m.value_bits - 1) : 0;

  const int floats = kLanes * bytes_of(m.number), smalls = kLanes * m.small_bits / 8;
  const int sub_scales = m.has_sub_scales ? m.blocks_per_group * smalls * (m.offset == Offset::minimum ? 2 : 1) : 0;
  m.offsets_at = floats;
  m.sub_scales_at = floats + (m.offset == Offset::minimum ? floats : m.offset == Offset::zero_point ? smalls : 0);
  m.header_bytes = m.sub_scales_at + round_up(sub_scales, 64);
  if (m.has_sub_scales) m.grouping = find_grouping(m);
}

}  // namespace

void derive_fields(Matrix& m) {
  m.tiles = ceil_div(m.rows, kLanes);
  m.steps = ceil_div(m.columns, kLanes);
  m.step_bytes = kLanes * kLanes * (m.bits ? m.bits : 8 * bytes_of(m.number)) / 8;
  m.tile_bytes = static_cast<size_t>(m.steps) * m.step_bytes;
  if (!m.bits) return;
  derive_headers(m);
  m.tile_bytes += static_cast<size_t>(ceil_div(m.columns, m.group)) * m.header_bytes;
}

Number parse_number(const Args& args, std::string_view name) {
  return args.choice<Number>(name, {"float32", "float16", "bfloat16"});
}

Matrix parse_layout(const Args& args) {
  Matrix m{};
  m.rows = args.integer("rows", 1);
  m.columns = args.integer("columns", 1);
  m.bits = args.integer("bits", 0, 8);
  m.number = parse_number(args, "number");
  if (m.bits) parse_codes(args, m);
  derive_fields(m);
  return m;
}

Matrix parse_matrix(const Args& args, bool writable) {
  Matrix m = parse_layout(args);
  const size_t bytes = m.tiles * m.tile_bytes;
  m.data = writable ? args.array<uint8_t>("data", bytes).data()
                    : const_cast<uint8_t*>(args.array<const uint8_t>("data", bytes).data());
  return m;
}

}  // namespace tokenloom
