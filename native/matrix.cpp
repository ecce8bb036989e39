#include "matrix.h"

#include <algorithm>
#include <bit>

namespace tokenloom {
namespace {

// The fewest of these bits that hold the table's values, once centred. Its entries are then stored that way.
void parse_table(const Args& args, Matrix& m, std::initializer_list<int> widths) {
  const auto table = args.array<const int8_t>("table", 16).first(16);
  const int lowest = *std::min_element(table.begin(), table.end()),
            highest = *std::max_element(table.begin(), table.end());
  const int* bits = std::find_if(widths.begin(), widths.end(), [&](int bits) {
    return bits == 7 ? std::max(-lowest, highest) <= kLargest7BitValue
                     : std::max(-lowest - 1, highest) < 1 << (bits - 1);
  });
  require(bits != widths.end() && m.offset == Offset::centre, "table", "has too large a value, or an offset");
  m.value_bits = *bits;
  for (int i = 0; i < 16; ++i) m.table[i] = static_cast<uint8_t>(table[i] + (1 << (m.value_bits - 1)));
}

// Returns the bits of an index.
int parse_codebook(const Args& args, Matrix& m) {
  const auto book = args.array<const uint32_t>("codebook", 1);
  const uint32_t codes = m.coding == Coding::quads ? 0x07070707 : m.bits == 1 ? ~0u : 0x33333333;
  require(std::has_single_bit(book.size()), "codebook", "must have an entry for every index");
  require(std::none_of(book.begin(), book.end(), [&](uint32_t entry) { return entry & ~codes; }), "codebook",
          "has too wide a code");
  m.codebook = book.data();
  return std::countr_zero(book.size());
}

int find_grouping(const Matrix& m, int index_bits) {
  const Grouping* found = std::find_if(std::begin(kGroupings), std::end(kGroupings), [&](const Grouping& g) {
    return g.bits == m.bits && g.value_bits == m.value_bits && g.sub_block == m.block && g.small_bits == m.small_bits &&
           g.offset == m.offset && g.coding == m.coding && g.index_bits == index_bits;
  });
  require(found != std::end(kGroupings) && m.group == kGroupColumns && m.number == Number::f16, "sub_block",
          "no kernel has this format");
  require(m.columns % kGroupColumns == 0, "columns", "must be whole groups");
  return static_cast<int>(found - kGroupings);
}

// What the codes stand for.
void parse_values(const Args& args, Matrix& m) {
  if (args.has("coding")) m.coding = args.choice<Coding>("coding", {"plain", "octets", "quads", "trits"});
  m.has_table = args.has("table");
  m.e4m3 = args.flag("e4m3");
  m.levels = args.optional_array<const float>("levels", 16);
  m.value_bits = m.bits;
  if (m.coding != Coding::plain) {
    require(m.has_sub_scales, "coding", "needs sub-scales");
    parse_table(args, m, {5, 6, 7});
  } else if (m.bits == 1) {
    parse_table(args, m, {2});
  } else if (m.has_table) {
    require(m.bits == 4, "table", "needs codes of 1 or 4 bits");
    parse_table(args, m, {6, 8});
  }
  const bool simple = m.offset == Offset::centre && !m.has_sub_scales;
  require(!m.e4m3 || (simple && m.bits == 8 && m.number != Number::e4m3), "e4m3", "needs 8 bits and one wider scale");
  m.small_pairs = args.flag("small_pairs");
  require(!m.small_pairs || (simple && m.bits == 8 && !m.e4m3), "small_pairs", "need 8 bits and one scale");
  require(!m.levels || (simple && m.bits == 4 && m.has_table), "levels", "need 4 bits, a table and one scale");
  const bool has_book = m.coding == Coding::octets || m.coding == Coding::quads;
  if (m.has_sub_scales) m.grouping = find_grouping(m, has_book ? parse_codebook(args, m) : 0);
}

void parse_codes(const Args& args, Matrix& m) {
  require(m.bits != 7, "bits", "must be 1 to 6, or 8");
  m.group = args.integer("group", kLanes);
  require(m.group % kLanes == 0, "group", "must be a multiple of 16");
  m.offset = args.choice<Offset>("offset", {"centre", "zero_point", "minimum"});
  m.has_sub_scales = args.has("sub_block");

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
  parse_values(args, m);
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
}

}  // namespace

void derive_fields(Matrix& m) {
  m.tiles = ceil_div(m.rows, kLanes);
  m.steps = ceil_div(m.columns, kLanes);
  m.step_bytes = kLanes * kLanes * (m.bits ? m.bits : 8 * bytes_of(m.number)) / 8;
  if (m.coding != Coding::plain) m.step_bytes = 64 * kGroupings[m.grouping].planes / (kGroupColumns / kLanes);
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
  m.number =
      m.bits ? args.choice<Number>("number", {"float32", "float16", "bfloat16", "e4m3"}) : parse_number(args, "number");
  m.factor = args.has("factor") ? static_cast<float>(args.real("factor", -1e30, 1e30)) : 1;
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
