// Reading the packed family. docs/weights.md draws the layout, and pack.h writes it.
#pragma once

#include "lanes.h"

namespace tokenloom {
namespace {

constexpr uint32_t kEachByte = 0x01010101;

// A kind of code: how many bits are stored, and how many the value has. If those differ, there is a table.
template <int Stored, int ValueBits = Stored>
struct Codes {
  static constexpr int kBits = ValueBits;
  static constexpr int kStepBytes = kLanes * kLanes * Stored / 8;
  static constexpr int kLowBits = Stored == 8 ? 8 : Stored >= 4 ? 4 : 2, kHighBits = Stored - kLowBits;

  // The values of a step's columns 4q to 4q + 3, in each lane's four bytes.
  static INLINE U quad(const Matrix& m, const uint8_t* step, int q) {
    constexpr int kPerVector = 8 / kLowBits;
    U codes = load_words(step + 64 * (q / kPerVector)) >> (q % kPerVector * kLowBits) & kEachByte * ((1 << kLowBits) - 1);
    if constexpr (kHighBits > 0) {
      const U high = kHighBits == 2 ? load_words(step + 32 * kLowBits) : nibbles(step + 32 * kLowBits);
      const int shift = kLowBits - q * kHighBits;
      codes = codes | ((shift >= 0 ? high << shift : high >> -shift) & (kEachByte * ((1 << kHighBits) - 1) << kLowBits));
    }
    return ValueBits != Stored ? look_up(m.table, codes) : codes;
  }

  static INLINE U quad_for_dot(const Matrix& m, const uint8_t* step, int q) {
    return quad(m, step, q) ^ (kBits == 8 && kSignedBytes ? kEachByte * 0x80 : 0);
  }

 private:
  // 32 bytes as 64: the low nibbles are rows 0 to 7, and the high ones rows 8 to 15. Upper bits are left dirty.
  static INLINE U nibbles(const uint8_t* p) {
#if TOKENLOOM_PART_BYTES == 64
    typedef uint32_t Half __attribute__((vector_size(32)));
    const Half half = read<Half>(p);
    return {{__builtin_shufflevector(half, half >> 4, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15)}};
#else
    U result;
    UNROLL for (int i = 0; i < kParts / 2; ++i) {
      result.part[i] = read<Words>(p + i * sizeof(Words));
      result.part[i + kParts / 2] = result.part[i] >> 4;
    }
    return result;
#endif
  }
};

// Calls `f.template operator()<Codes>()` for a quantised matrix.
template <class Function>
INLINE void with_codes(const Matrix& m, Function f) {
  switch (m.bits) {
    case 2: return f.template operator()<Codes<2>>();
    case 3: return f.template operator()<Codes<3>>();
    case 4:
      if (!m.has_table) return f.template operator()<Codes<4>>();
      return m.value_bits == 6 ? f.template operator()<Codes<4, 6>>() : f.template operator()<Codes<4, 8>>();
    case 5: return f.template operator()<Codes<5>>();
    case 6: return f.template operator()<Codes<6>>();
    default: return f.template operator()<Codes<8>>();
  }
}

INLINE F load_number(const uint8_t* p, Number number) {
  if (number == Number::f16) return load_halves(p);
  if (number == Number::f32) return as_float(load_words(p));
  uint32_t words[kLanes];
  for (int i = 0; i < kLanes; ++i) words[i] = read<uint16_t>(p + 2 * i);
  return as_float(load_words(words) << 16);
}

// Sixteen unsigned integers of 4, 6 or 8 bits.
INLINE U load_small(const uint8_t* p, int bits) {
  if (bits == 8) return load_bytes(p);
  typedef uint64_t Pair __attribute__((vector_size(16)));
  typedef uint32_t Quad __attribute__((vector_size(16)));
  const uint64_t low = read<uint64_t>(p);
  Quad bytes = (Quad)Pair{low, low >> 4} & kEachByte * 15;
  if (bits == 6) {
    const uint32_t high = read<uint32_t>(p + 8);
    bytes |= Quad{high << 4, high << 2, high, high >> 2} & kEachByte * 0x30;
  }
  return load_bytes(reinterpret_cast<const uint8_t*>(&bytes));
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
    const uint32_t bias = m.offset == Offset::centre ? 1 << (m.small_bits - 1) : 0;
    return scale * to_float(small(m, tile, m.sub_scales_at) - bias);
  }

  INLINE F offset(const Matrix& m, const uint8_t* tile, F scale) const {
    if (m.offset == Offset::zero_point) return scale * to_float(U{} - zero_point(m, tile));
    const F minimum = load_number(tile + header + m.offsets_at, m.number);
    return m.has_sub_scales ? minimum * to_float(small(m, tile, m.sub_minimums_at)) : minimum;
  }

  INLINE U zero_point(const Matrix& m, const uint8_t* tile) const {
    return load_small(tile + header + m.offsets_at, m.small_bits);
  }

 private:
  INLINE U small(const Matrix& m, const uint8_t* tile, int at) const {
    return load_small(tile + header + at + index * 2 * m.small_bits, m.small_bits);
  }
};

// Columns 2 * pair and 2 * pair + 1 of a step of float weights.
template <Number N>
INLINE void load_pair(const uint8_t* step, int pair, F& even, F& odd) {
  if constexpr (N == Number::bf16) {
    const U both = load_words(step + 64 * pair);
    even = as_float(both << 16);
    odd = as_float(both & 0xffff0000u);
  } else {
    constexpr int kColumnBytes = N == Number::f32 ? 64 : 32;
    even = load_number(step + 2 * pair * kColumnBytes, N);
    odd = load_number(step + (2 * pair + 1) * kColumnBytes, N);
  }
}

template <class Function>
INLINE void with_number(Number number, Function f) {
  switch (number) {
    case Number::f32: return f.template operator()<Number::f32>();
    case Number::f16: return f.template operator()<Number::f16>();
    default: return f.template operator()<Number::bf16>();
  }
}

// Decodes the next `steps` steps of any tile to float32, one vector per column, `stride` floats apart. They must end
// where a block does.
void decode_floats(const Matrix& m, const uint8_t* tile, Walk& walk, int steps, float* out, int stride) {
  if (!m.bits) {
    return with_number(m.number, [&]<Number N>() INLINED {
      for (; steps; --steps, walk.codes += m.step_bytes) {
        UNROLL for (int pair = 0; pair < kLanes / 2; ++pair, out += 2 * stride) {
          F even, odd;
          load_pair<N>(tile + walk.codes, pair, even, odd);
          store(out, even);
          store(out + stride, odd);
        }
      }
    });
  }
  while (steps) {
    const int block_steps = walk.enter(m);
    const F scale = walk.scale(m, tile);
    const U zero = m.offset == Offset::zero_point ? walk.zero_point(m, tile) : splat(static_cast<uint32_t>(m.centre));
    const F minimum = m.offset == Offset::minimum ? walk.offset(m, tile, scale) : F{};
    for (int step = 0; step < block_steps; ++step, walk.codes += m.step_bytes) {
      U quads[4];
      with_codes(m, [&]<class C>() INLINED {
        UNROLL for (int q = 0; q < 4; ++q) quads[q] = C::quad(m, tile + walk.codes, q);
      });
      UNROLL for (int column = 0; column < kLanes; ++column, out += stride) {
        store(out, scale * to_float((quads[column / 4] >> (column % 4 * 8) & 0xffu) - zero) + minimum);
      }
    }
    steps -= block_steps;
  }
}

void read_row(const Matrix& m, int row, float* out, bool add) {
  const uint8_t* tile = m.data + row / kLanes * m.tile_bytes;
  float decoded[kMaxBlock * kLanes];
  Walk walk(m);
  for (int column = 0; column < m.columns; column += kMaxBlock) {
    decode_floats(m, tile, walk, least(kMaxBlock / kLanes, m.steps - column / kLanes), decoded, kLanes);
    for (int i = 0; i < least(kMaxBlock, m.columns - column); ++i) {
      const float value = decoded[i * kLanes + row % kLanes];
      out[column + i] = add ? out[column + i] + value : value;
    }
  }
}

}  // namespace
}  // namespace tokenloom
