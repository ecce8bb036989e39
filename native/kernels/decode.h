// Reading the packed family. docs/weights.md draws the layout, and pack.h writes it.
#pragma once

#include "lanes.h"

namespace tokenloom {
namespace {

constexpr uint32_t kEachByte = 0x01010101;

// Bits [from, from + bits) of each code of a quad lie at bit `at` of each byte of a plane.
struct Field {
  int quad, from, bits, plane, at;
};

// A step of b-bit codes is b / 2 planes of 64 bytes, and if b is odd a last one of nibbles. As many quads as possible
// lie in one piece, since each further piece costs three instructions to read.
template <int Bits>
constexpr Field kFields[6] = {};
template <>
constexpr Field kFields<1>[6] = {{0, 0, 1, 0, 0}, {1, 0, 1, 0, 1}, {2, 0, 1, 0, 2}, {3, 0, 1, 0, 3}};
template <>
constexpr Field kFields<2>[6] = {{0, 0, 2, 0, 0}, {1, 0, 2, 0, 2}, {2, 0, 2, 0, 4}, {3, 0, 2, 0, 6}};
template <>
constexpr Field kFields<3>[6] = {{0, 0, 3, 0, 0}, {1, 0, 3, 0, 3}, {2, 0, 2, 0, 6}, {2, 2, 1, 1, 3}, {3, 0, 3, 1, 0}};
template <>
constexpr Field kFields<4>[6] = {{0, 0, 4, 0, 0}, {1, 0, 4, 0, 4}, {2, 0, 4, 1, 0}, {3, 0, 4, 1, 4}};
template <>
constexpr Field kFields<5>[6] = {{0, 0, 5, 0, 0}, {1, 2, 3, 0, 5}, {1, 0, 2, 2, 0},
                                 {2, 0, 5, 1, 0}, {3, 2, 3, 1, 5}, {3, 0, 2, 2, 2}};
template <>
constexpr Field kFields<6>[6] = {{0, 0, 6, 0, 0}, {1, 0, 6, 1, 0}, {2, 0, 6, 2, 0},
                                 {3, 0, 2, 0, 6}, {3, 2, 2, 1, 6}, {3, 4, 2, 2, 6}};
template <>
constexpr Field kFields<8>[6] = {{0, 0, 8, 0, 0}, {1, 0, 8, 1, 0}, {2, 0, 8, 2, 0}, {3, 0, 8, 3, 0}};

// Moves a field of each byte from one bit to another, and clears the rest.
INLINE U move_field(U x, int bits, int from, int to) {
  return (from >= to ? x >> (from - to) : x << (to - from)) & (kEachByte * ((1u << bits) - 1) << to);
}

// Eight lanes as sixteen: rows 8 to 15 are the same ones shifted down a nibble. `load(i)` gives the part from lane i.
template <class Load>
INLINE U both_nibbles(Load load) {
#if TOKENLOOM_PART_BYTES == 64
  const auto half = load(0);
  return {{__builtin_shufflevector(half, half >> 4, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15)}};
#else
  U result;
  UNROLL for (int i = 0; i < kParts / 2; ++i) {
    result.part[i] = load(i * kPartLanes);
    result.part[i + kParts / 2] = result.part[i] >> 4;
  }
  return result;
#endif
}

#if TOKENLOOM_PART_BYTES == 64
typedef uint32_t HalfWords __attribute__((vector_size(32)));
INLINE HalfWords half_from_bytes(const uint8_t* p) {
  return (HalfWords)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(read<int64_t>(p)));
}
#else
using HalfWords = Words;
INLINE HalfWords half_from_bytes(const uint8_t* p) { return from_bytes(p); }
#endif

// GCC 12 would load a plane again for each of its fields.
INLINE U load_once(const uint8_t* plane) {
  U words = load_words(plane);
#if defined(__x86_64__)
  UNROLL for (int i = 0; i < kParts; ++i) asm("" : "+v"(words.part[i]));
#endif
  return words;
}

// A kind of code: how many bits are stored, and how many the value has. If those differ, there is a table.
template <int Stored, int ValueBits = Stored>
struct Codes {
  static constexpr int kStored = Stored, kBits = ValueBits;
  static constexpr int kStepBytes = kLanes * kLanes * Stored / 8;

  static INLINE bool fit(const Matrix& m) { return m.bits == Stored && m.value_bits == ValueBits; }

  // The values of a step's columns 4q to 4q + 3, in each lane's four bytes.
  static INLINE U quad(const Matrix& m, const uint8_t* step, int q) {
    U codes{};
    UNROLL for (int i = 0; i < 6; ++i) {
      const Field f = kFields<Stored>[i];
      if (!f.bits || f.quad != q) continue;
      const uint8_t* plane = step + 64 * f.plane;
      const auto half = [&](int lane) INLINED { return read<HalfWords>(plane + 4 * lane); };
      codes = codes | move_field(f.plane == Stored / 2 ? both_nibbles(half)
                                 : Stored == 8         ? load_words(plane)
                                                       : load_once(plane),
                                 f.bits, f.at, f.from);
    }
    return ValueBits != Stored ? look_up(m.table, codes) : codes;
  }
};

// Calls `f.template operator()<Codes>()` for a quantised matrix whose coding is plain.
template <class Function>
INLINE void with_codes(const Matrix& m, Function f) {
  switch (m.bits) {
    case 1:
      return f.template operator()<Codes<1, 2>>();
    case 2:
      return f.template operator()<Codes<2>>();
    case 3:
      return f.template operator()<Codes<3>>();
    case 4:
      if (!m.has_table) return f.template operator()<Codes<4>>();
      return m.value_bits == 6 ? f.template operator()<Codes<4, 6>>() : f.template operator()<Codes<4, 8>>();
    case 5:
      return f.template operator()<Codes<5>>();
    case 6:
      return f.template operator()<Codes<6>>();
    default:
      return f.template operator()<Codes<8>>();
  }
}

INLINE F load_number(const uint8_t* p, Number number) {
  if (number == Number::f16) return load_halves(p);
  if (number == Number::f32) return as_float(load_words(p));
  if (number == Number::e4m3) return load_e4m3(p) * kE4m3Unit;
  uint32_t words[kLanes];
  for (int i = 0; i < kLanes; ++i) words[i] = read<uint16_t>(p + 2 * i);
  return as_float(load_words(words) << 16);
}

// Sixteen zero points of 4 or 8 bits.
INLINE U load_zero_points(const uint8_t* p, int bits) {
  if (bits == 8) return load_bytes(p);
  return both_nibbles([&](int lane) INLINED { return half_from_bytes(p + lane); }) & 15u;
}

// Steps through the blocks of a quantised tile. Positions are byte offsets, so one walk serves several tiles.
struct Walk {
  size_t header = 0, codes = 0;
  int index = -1;  // of the block within its group
  int steps_left;

  explicit Walk(const Matrix& m) : steps_left(m.steps) {}

  // Enters the next block and returns its steps. The caller advances `codes` over them.
  INLINE int enter(const Matrix& m) {
    if (++index == m.blocks_per_group) index = 0;
    if (index == 0) {
      header = codes;
      codes += m.header_bytes;
    }
    const int steps = least(m.block / kLanes, steps_left);
    steps_left -= steps;
    return steps;
  }

  // A weight is scale * (code - centre) + offset.
  INLINE F scale(const Matrix& m, const uint8_t* tile) const {
    const F scale = load_number(tile + header, m.number);
    if (!m.has_sub_scales) return scale;
    if (m.coding != Coding::plain) return scale * to_float(small(m, tile, index) << 1 | 1u);
    const uint32_t bias = m.offset == Offset::centre ? 1 << (m.small_bits - 1) : 0;
    return scale * to_float(small(m, tile, index) - bias);
  }

  INLINE F offset(const Matrix& m, const uint8_t* tile, F scale) const {
    if (m.offset == Offset::zero_point) return scale * to_float(U{} - zero_point(m, tile));
    const F minimum = load_number(tile + header + m.offsets_at, m.number);
    return m.has_sub_scales ? minimum * to_float(small(m, tile, m.blocks_per_group + index)) : minimum;
  }

  INLINE U zero_point(const Matrix& m, const uint8_t* tile) const {
    return load_zero_points(tile + header + m.offsets_at, m.small_bits);
  }

 private:
  // A group's sub-scales and then its sub-minimums are packed like the columns of steps.
  INLINE U small(const Matrix& m, const uint8_t* tile, unsigned column) const {
    const uint8_t* const steps = tile + header + m.sub_scales_at;
    const unsigned quad = column / 4, bits = m.small_bits;
    const U bytes = bits == 4                ? load_words(steps + 64 * (quad / 2)) >> quad % 2 * 4
                    : bits == 6 && quad == 3 ? Codes<6>::quad(m, steps, 3)
                                             : load_words(steps + 64 * quad);
    return bytes >> column % 4 * 8 & ((1u << bits) - 1);
  }
};

}  // namespace
}  // namespace tokenloom
