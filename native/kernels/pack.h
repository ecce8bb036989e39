// Writing the packed family. Each function reads a tile's rows into lanes, one vector per column, and works from there.
#pragma once

#include "codebooks.h"

namespace tokenloom {
namespace {

INLINE int whole_steps(int columns) { return (columns + kLanes - 1) / kLanes * kLanes; }

// Moves 16 bytes of each of four rows into their lanes.
template <int ElementBytes>
INLINE void transpose(const uint8_t* from, size_t row_stride, uint32_t* lanes) {
  typedef uint32_t Quad __attribute__((vector_size(16)));
  Quad rows[4];
  UNROLL for (int r = 0; r < 4; ++r) rows[r] = read<Quad>(from + r * row_stride);
  const Quad a = __builtin_shufflevector(rows[0], rows[1], 0, 4, 1, 5),
             b = __builtin_shufflevector(rows[2], rows[3], 0, 4, 1, 5);
  const Quad c = __builtin_shufflevector(rows[0], rows[1], 2, 6, 3, 7),
             d = __builtin_shufflevector(rows[2], rows[3], 2, 6, 3, 7);
  const Quad words[4] = {__builtin_shufflevector(a, b, 0, 1, 4, 5), __builtin_shufflevector(a, b, 2, 3, 6, 7),
                         __builtin_shufflevector(c, d, 0, 1, 4, 5), __builtin_shufflevector(c, d, 2, 3, 6, 7)};
  UNROLL for (int w = 0; w < 4; ++w) {
    if constexpr (ElementBytes == 4) {
      write(lanes + w * kLanes, words[w]);
    } else {
      write(lanes + 2 * w * kLanes, words[w] & 0xffff);
      write(lanes + (2 * w + 1) * kLanes, words[w] >> 16);
    }
  }
}

template <class Element>
INLINE void read_elements(const Source& s, const uint8_t* first, int rows, uint32_t* lanes) {
  constexpr int kRun = 16 / sizeof(Element);
  int column = 0;
  if constexpr (sizeof(Element) > 1) {
    for (; rows == kLanes && s.column_stride == sizeof(Element) && column + kRun <= s.columns; column += kRun) {
      UNROLL for (int r = 0; r < kLanes; r += 4) {
        transpose<sizeof(Element)>(first + r * s.row_stride + column * sizeof(Element), s.row_stride,
                                   lanes + column * kLanes + r);
      }
    }
  }
  for (; column < s.columns; ++column) {
    const uint8_t* from = first + column * s.column_stride;
    uint32_t* to = lanes + column * kLanes;
    if (rows == kLanes && s.row_stride == sizeof(Element)) {
      prefetch(from, 8 * s.column_stride);
      for (int r = 0; r < kLanes; ++r) to[r] = read<Element>(from + r * sizeof(Element));
    } else {
      for (int r = 0; r < kLanes; ++r) to[r] = r < rows ? read<Element>(from + r * s.row_stride) : 0;
    }
  }
}

// Fills lanes[whole_steps(columns)][kLanes] with the tile's elements, zero beyond the source. Returns the end.
uint32_t* read_lanes(const Source& s, int tile, uint32_t* lanes) {
  if (!s.data) return lanes;
  const uint8_t* first = s.data + tile * kLanes * s.row_stride;
  const int rows = least(kLanes, s.rows - tile * kLanes);
  if (s.element_bytes == 4) read_elements<uint32_t>(s, first, rows, lanes);
  if (s.element_bytes == 2) read_elements<uint16_t>(s, first, rows, lanes);
  if (s.element_bytes == 1) read_elements<uint8_t>(s, first, rows, lanes);
  for (int column = s.columns; column < whole_steps(s.columns); ++column) store(lanes + column * kLanes, U{});
  return lanes + whole_steps(s.columns) * kLanes;
}

INLINE void store_raw(uint8_t* to, const uint32_t* lanes, Number number) {
  if (number == Number::f32) return store(to, load_words(lanes));
  if (number == Number::e4m3) return store_bytes(to, (load_words(lanes) ^ 0x80u) - 0x80u);
  uint16_t halves[kLanes];
  for (int i = 0; i < kLanes; ++i) halves[i] = static_cast<uint16_t>(lanes[i]);
  __builtin_memcpy(to, halves, sizeof halves);
}

void store_zero_points(uint8_t* to, const uint32_t* lanes, int bits) {
  for (int i = 0; i < 2 * bits; ++i)
    to[i] = static_cast<uint8_t>(bits == 8 ? lanes[i] : (lanes[i] & 15) | lanes[i + 8] << 4);
}

template <int Bits>
INLINE void store_planes(uint8_t* step, const U (&quads)[4]) {
  U planes[(Bits + 1) / 2] = {};
  UNROLL for (int i = 0; i < 6; ++i) {
    const Field f = kFields<Bits>[i];
    if (f.bits) planes[f.plane] = planes[f.plane] | move_field(quads[f.quad], f.bits, f.from, f.at);
  }
  UNROLL for (int i = 0; i < Bits / 2; ++i) store(step + 64 * i, planes[i]);
  if constexpr (Bits % 2) {
    uint32_t words[kLanes];
    store(words, planes[Bits / 2]);
    for (int i = 0; i < 8; ++i) write(step + 64 * (Bits / 2) + 4 * i, words[i] | words[i + 8] << 4);
  }
}

void store_quads(const Matrix& m, uint8_t* step, const U (&quads)[4]) {
  with_codes(m, [&]<class C>() INLINED { store_planes<C::kStored>(step, quads); });
}

// Writes one step from `code(column)`, which must fit in the matrix's bits.
template <class Code>
INLINE void store_step(const Matrix& m, uint8_t* step, Code code) {
  U quads[4];
  for (int q = 0; q < 4; ++q)
    quads[q] = code(4 * q) | code(4 * q + 1) << 8 | code(4 * q + 2) << 16 | code(4 * q + 3) << 24;
  store_quads(m, step, quads);
}

// Packs a group's sub-scales and any sub-minimums as if they were columns of codes, in as many planes as they reach.
void store_sub_scales(const Matrix& m, uint8_t* header, const uint32_t* sub_scales, const uint32_t* sub_minimums) {
  Matrix smalls{};
  smalls.bits = m.small_bits;
  const int each = m.blocks_per_group, count = m.offset == Offset::minimum ? 2 * each : each;
  uint8_t steps[2 * kLanes * kLanes];
  for (int first = 0; first < count; first += kLanes) {
    store_step(smalls, steps + first * 2 * m.small_bits, [&](int i) INLINED {
      if ((i += first) >= count) return U{};
      return load_words(i < each ? sub_scales + i * kLanes : sub_minimums + (i - each) * kLanes) &
             ((1u << m.small_bits) - 1);
    });
  }
  __builtin_memcpy(header + m.sub_scales_at, steps, m.header_bytes - m.sub_scales_at);
}

// As `read_lanes`, for the matrix's columns in their order, and converted to float32 if `widened`.
uint32_t* read_floats(const FloatSource& from, const Matrix& m, int tile, bool widened, uint32_t* lanes) {
  uint32_t* const end = lanes + whole_steps(m.columns) * kLanes;
  if (!from.order) read_lanes(from.values, tile, lanes);
  for (int column = 0; from.order && column < whole_steps(m.columns);) {
    const int first = column < m.columns ? from.order[column] : -1;
    if (first < 0) {
      store(lanes + column++ * kLanes, U{});
      continue;
    }
    Source run = from.values;
    run.data += first * run.column_stride;
    run.columns = 1;
    while (column + run.columns < m.columns && from.order[column + run.columns] == first + run.columns) ++run.columns;
    read_lanes(run, tile, lanes + column * kLanes);
    column += run.columns;
  }
  for (uint32_t* column = lanes; widened && column < end && from.number == Number::bf16; column += kLanes)
    store(column, load_words(column) << 16);
  for (uint32_t* column = lanes; widened && column < end && from.number == Number::f16; column += kLanes) {
    uint8_t halves[2 * kLanes];
    store_raw(halves, column, from.number);
    store(column, load_halves(halves));
  }
  return end;
}

// The matrix has the source's type, or float16.
void pack_floats(const FloatSource& from, const Matrix& m, int tile, uint32_t* lanes) {
  uint8_t* to = m.data + tile * m.tile_bytes;
  const bool converted = m.number != from.number;
  const uint32_t* end = read_floats(from, m, tile, converted, lanes);
  const int column_bytes = m.step_bytes / kLanes;
  for (; lanes < end; lanes += 2 * kLanes, to += 2 * column_bytes) {
    if (converted) {
      store_halves(to, as_float(load_words(lanes)));
      store_halves(to + column_bytes, as_float(load_words(lanes + kLanes)));
    } else if (m.number == Number::bf16) {
      store(to, load_words(lanes) | load_words(lanes + kLanes) << 16);
    } else {
      store_raw(to, lanes, m.number);
      store_raw(to + column_bytes, lanes + kLanes, m.number);
    }
  }
}

// The 32 bits from `bit` of each lane's stream of words.
INLINE U bits_at(const uint32_t* words, size_t bit) {
  const uint32_t* word = words + bit / 32 * kLanes;
  const int shift = bit % 32;
  return shift ? load_words(word) >> shift | load_words(word + kLanes) << (32 - shift) : load_words(word);
}

// Reads a tile's bytes as words, with one of zeros before and after. Returns the end.
uint32_t* read_blocks(const Source& s, int tile, uint32_t* lanes) {
  if (!s.data) return lanes;
  const int whole = s.columns / 4, rows = least(kLanes, s.rows - tile * kLanes);
  const uint8_t* first = s.data + tile * kLanes * s.row_stride;
  store(lanes, U{});
  read_elements<uint32_t>({s.data, s.rows, whole, 4, s.row_stride, 4, nullptr, 0, 0}, first, rows, lanes + kLanes);
  uint32_t* tail = lanes + (whole + 1) * kLanes;
  store(tail, U{});
  store(tail + kLanes, U{});
  for (int r = 0; r < rows; ++r) __builtin_memcpy(tail + r, first + r * s.row_stride + 4 * whole, s.columns % 4);
  return tail + 2 * kLanes;
}

uint32_t* gather_lanes(const Source& s, const uint32_t* blocks, size_t block_bytes, uint32_t* lanes) {
  for (int column = 0; column < whole_steps(s.columns); ++column) store(lanes + column * kLanes, U{});
  size_t start = 32;
  for (int column = 0; column < s.columns; column += s.per_block, start += 8 * block_bytes) {
    for (int i = 0; i < s.move_count; ++i) {
      const Move move = s.moves[i];
      uint32_t* word = lanes + (column + move.word) * kLanes;
      store(word, load_words(word) | ((bits_at(blocks, start + move.bit) & move.mask) ^ move.flip));
    }
  }
  return lanes + whole_steps(s.columns) * kLanes;
}

// Writes a step of 8-bit floats, column by column. The kernels cannot read NaN, so a row that has one gets it as its
// scale.
void store_e4m3_step(const Matrix& m, uint8_t* step, uint8_t* scales, const uint32_t* words, int columns) {
  U carries{};
  for (int i = 0; i < kLanes; ++i) {
    uint32_t codes[kLanes];
    store(codes, i < columns ? load_words(words + i / 4 * kLanes) >> i % 4 * 8 & 0xffu : U{});
    store_raw(step + i * kLanes, codes, Number::e4m3);
    carries = carries | ((load_words(codes) & 0x7fu) + 1u);
  }
  uint32_t is_nan[kLanes];
  store(is_nan, carries >> 7);
  if (!sum_of(carries >> 7)) return;
  const int bytes = m.offsets_at / kLanes;
  for (int r = 0; r < kLanes; ++r) {
    if (is_nan[r]) __builtin_memset(scales + r * bytes, 0xff, bytes);
  }
}

// A coded group's words are its planes already.
void store_coded_group(const Matrix& m, uint8_t* planes, const uint32_t* words, bool parity) {
  const Grouping g = kGroupings[m.grouping];
  for (int p = 0; p < g.planes; ++p) {
    U plane = load_words(words + p * kLanes);
    if (parity && p >= first_sign_plane(g)) {
      U odd = plane ^ plane >> 16;
      odd = odd ^ odd >> 8;
      plane = plane | (odd ^ odd >> 4) << 28;
    }
    store(planes + 64 * p, plane);
  }
}

void pack_codes(const CodeSources& from, const Matrix& m, int tile, uint32_t* blocks) {
  const auto fill = [&](const Source& s, uint32_t* lanes) {
    return s.moves ? gather_lanes(s, blocks, from.block_bytes, lanes) : read_lanes(s, tile, lanes);
  };
  uint32_t* words = read_blocks(from.blocks, tile, blocks);
  uint32_t* scales = fill(from.words, words);
  uint32_t* offsets = fill(from.scales, scales);
  uint32_t* sub_scales = fill(from.offsets, offsets);
  uint32_t* sub_minimums = fill(from.sub_scales, sub_scales);
  fill(from.sub_minimums, sub_minimums);

  uint8_t* to = m.data + tile * m.tile_bytes;
  Walk walk(m);
  for (int block = 0, column = 0; walk.steps_left; ++block) {
    const int steps = walk.enter(m), group = block / m.blocks_per_group;
    uint8_t* header = to + walk.header;
    if (walk.index == 0) {
      __builtin_memset(header, 0, m.header_bytes);
      store_raw(header, scales + group * kLanes, m.number);
      if (m.offset == Offset::minimum) store_raw(header + m.offsets_at, offsets + group * kLanes, m.number);
      if (m.offset == Offset::zero_point)
        store_zero_points(header + m.offsets_at, offsets + group * kLanes, m.small_bits);
      if (m.has_sub_scales) store_sub_scales(m, header, sub_scales + block * kLanes, sub_minimums + block * kLanes);
      if (m.coding != Coding::plain)
        store_coded_group(m, to + walk.codes, words + group * kGroupings[m.grouping].planes * kLanes, from.parity);
    }

    for (int step = 0; step < steps; ++step, column += kLanes, walk.codes += m.step_bytes) {
      if (m.coding != Coding::plain) continue;
      if (m.e4m3) {
        store_e4m3_step(m, to + walk.codes, header, words + column / 4 * kLanes, m.columns - column);
        continue;
      }
      if (from.code_bits == 8 && !from.order && column + kLanes <= m.columns) {  // the words are quads already
        U quads[4];
        UNROLL for (int q = 0; q < 4; ++q) quads[q] = load_words(words + (column / 4 + q) * kLanes);
        store_quads(m, to + walk.codes, quads);
        continue;
      }
      store_step(m, to + walk.codes, [&](int i) INLINED {
        const int index = column + i >= m.columns ? -1 : from.order ? from.order[column + i] : column + i;
        if (index < 0) return U{};
        const int bit = index * from.code_bits, shift = bit % 32;
        const uint32_t* word = words + bit / 32 * kLanes;
        U code = load_words(word) >> shift;
        if (shift + from.code_bits > 32) code = code | load_words(word + kLanes) << (32 - shift);
        return code & ((1u << m.bits) - 1);
      });
    }
  }
}

}  // namespace
}  // namespace tokenloom
