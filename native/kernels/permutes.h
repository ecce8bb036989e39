// Reading coded groups with AVX-512 VBMI. Its byte permutation looks 64 indices up in 64 entries at once, so a small
// codebook is faster to search piece by piece than to gather from.
#pragma once

#include "multiply_grouped.h"

namespace tokenloom {
namespace {

INLINE U permute(const uint8_t* table, U indices) {
  return {{(Words)_mm512_permutexvar_epi8((__m512i)indices.part[0], read<__m512i>(table))}};
}

// Each byte is the eight bits from its offset in the 64 bits around it.
INLINE U bits_from(U words, U offsets) {
  return {{(Words)_mm512_multishift_epi64_epi8((__m512i)offsets.part[0], (__m512i)words.part[0])}};
}

INLINE U merge_bits(uint32_t mask, U chosen, U rest) {
  return {{(Words)_mm512_ternarylogic_epi32((__m512i)chosen.part[0], (__m512i)rest.part[0], _mm512_set1_epi32(mask),
                                            0xe4)}};
}

// A codebook whose entries are cut into two bytes, each with half of the codes.
template <int Index>
struct SplitBook {
  static constexpr Grouping kIs = kGroupings[Index];
  static constexpr int kEntries = 1 << kIs.index_bits;
  static constexpr uint32_t kCode = (1 << kIs.bits) - 1;
  alignas(64) uint8_t halves[2][kEntries];
  uint8_t values[64];  // of a code and its sign, whatever the other bits are

  INLINE explicit SplitBook(const Matrix& m) {
    for (int i = 0; i < kEntries; i += kLanes) {
      const U entries = load_words(m.codebook + i);
      UNROLL for (int half = 0; half < 2; ++half) {
        const U codes = kIs.coding == Coding::quads ? entries >> 16 * half : entries >> 4 * half & 3 * kEachByte;
        const U pairs = codes | codes >> (kIs.coding == Coding::quads ? 4 : 6);
        const U bytes = kIs.coding == Coding::quads ? pairs : pairs | pairs >> 12;
        write(halves[half] + i, _mm512_cvtepi32_epi8((__m512i)bytes.part[0]));
      }
    }
    const U numbers = nearest_int(lane_numbers());
    const U indices = (numbers << 2 | numbers << 10 | numbers << 18 | numbers << 26) + 0x03020100u;
    store(values, look_up(m.table, indices & (kCode | 8) * kEachByte));
  }
};

// As CodedQuads, for a matrix whose `codebook` is a SplitBook.
template <int Index>
struct PermutedQuads {
  using Book = SplitBook<Index>;
  static constexpr Grouping kIs = kGroupings[Index];
  static constexpr bool kQuads = kIs.coding == Coding::quads;
  struct Room {};
  const uint8_t* planes;
  mutable U found[2] = {};  // of one plane: the octets' halves, or its even and its odd quads

  INLINE PermutedQuads(const uint8_t* first, Room&) : planes(first) {}

  // `high[i]` marks the indices that have bit 6 + i.
  template <int Bits>
  static INLINE __m512i search(const uint8_t* table, __m512i low, const __mmask64* high) {
    if constexpr (Bits == 7) {
      return _mm512_mask_permutexvar_epi8(_mm512_permutexvar_epi8(low, read<__m512i>(table)), high[0], low,
                                          read<__m512i>(table + 64));
    } else {
      return _mm512_mask_blend_epi8(high[Bits - 7], search<Bits - 1>(table, low, high),
                                    search<Bits - 1>(table + (1 << (Bits - 1)), low, high));
    }
  }

  INLINE void find(const Book& book, size_t plane) const {
    static constexpr uint32_t kBit[] = {kEachByte,      kEachByte << 1, kEachByte << 2, kEachByte << 3,
                                        kEachByte << 4, kEachByte << 5, kEachByte << 6, kEachByte << 7};
    constexpr int kHigh = kIs.index_bits - 8;
    const __m512i low = read<__m512i>(planes + 64 * plane);
    __mmask64 high[2 + kHigh] = {_mm512_movepi8_mask(_mm512_slli_epi16(low, 1)), _mm512_movepi8_mask(low)};
    UNROLL for (int i = 0; i < kHigh; ++i) {
      const __m512i bits = read<__m512i>(planes + 64 * (index_planes(kIs) + plane * kHigh / 8));
      high[2 + i] = _mm512_test_epi8_mask(bits, _mm512_set1_epi32(kBit[plane * kHigh % 8 + i]));
    }
    const U a{{(Words)search<kIs.index_bits>(book.halves[0], low, high)}},
        b{{(Words)search<kIs.index_bits>(book.halves[1], low, high)}};
    found[0] = kQuads ? merge_bits(0x00ff00ff, a, b << 8) : a;
    found[1] = kQuads ? merge_bits(0x00ff00ff, a >> 8, b) : b;
  }

  INLINE U quad(const Matrix& m, size_t block, int q) const {
    const Book& book = *reinterpret_cast<const Book*>(m.codebook);
    if (q % (kQuads ? 4 : 8) == 0) find(book, kQuads ? 2 * block + q / 4 : block);
    const uint32_t at = kQuads ? 0x0c080400 + q / 2 % 2 * 16 * kEachByte : 0x06040200 + q / 2 * 8 * kEachByte;
    const U offsets{{(Words)_mm512_set1_epi64(uint64_t{at + 32 * kEachByte} << 32 | at)}};
    const U signs = load_words(planes + 64 * (first_sign_plane(kIs) + block));
    const int sign = q / 2 + q % 2 * 4;
    return permute(book.values, merge_bits(Book::kCode * kEachByte, bits_from(found[q % 2], offsets),
                                           sign <= 3 ? signs << (3 - sign) : signs >> (sign - 3)));
  }
};

template <int Index>
struct Permuted : Grouped<Index> {
  using Quads = PermutedQuads<Index>;
  static constexpr bool kSlow = false;
};

INLINE Operands as_quick(Operands o) {
  if (o.unpacking == Unpacking::small_codebook) o.unpacking = Unpacking::quick;
  return o;
}

template <int Index>
void multiply_permuted(const Matrix& matrix, int tile, int tiles, const Operands& o, int token, int tokens, float* sums,
                       uint8_t* panel) {
  const SplitBook<Index> book(matrix);
  Matrix m = matrix;
  m.codebook = reinterpret_cast<const uint32_t*>(&book);
  multiply_groups<Permuted<Index>>(m, tile, tiles, as_quick(o), token, tokens, sums, panel);
}

}  // namespace
}  // namespace tokenloom
