// Reading the groups whose codes stand for several weights each. docs/weights.md draws their planes.
//
// The integer kernels pass a Grouping that the compiler knows, and the others one that it does not.
#pragma once

#include "decode.h"

namespace tokenloom {
namespace {

constexpr int kGroupQuads = kGroupColumns / 4, kPlaneIndices = 4 * kLanes;

constexpr int index_planes(Grouping g) { return g.coding == Coding::quads ? 16 : 8; }  // of their low bytes
constexpr int first_sign_plane(Grouping g) { return index_planes(g) * g.index_bits / 8; }

// Joins one plane's low bytes to their high bits. `index_at` says where each lane's four indices go.
INLINE void join_indices(Grouping g, const uint8_t* planes, int plane, uint16_t* indices) {
  const int bits = g.index_bits - 8, at = plane * bits;
  const uint32_t mask = 0x01000100 * ((1u << bits) - 1);
  const U low = load_words(planes + 64 * plane),
          high = bits ? load_once(planes + 64 * (index_planes(g) + at / 8)) : U{};
  store(indices, (low & 0x00ff00ffu) | (high << (8 - at % 8) & mask));
  store(indices + 2 * kLanes, (low >> 8 & 0x00ff00ffu) | (high >> at % 8 & mask));
}

constexpr size_t index_at(size_t entry) { return entry / 4 * kPlaneIndices + entry % 2 * 2 * kLanes + entry / 2 % 2; }

// Each lane's entry. The indices are 4 bytes apart. Gather instructions are slower than this on most CPUs.
template <class Index>
INLINE U gather(const uint32_t* book, const Index* indices) {
  typedef uint32_t Four __attribute__((vector_size(16)));
  const auto entry = [&](int lane) INLINED { return book[indices[lane * 4 / sizeof(Index)]]; };
  const auto four = [&](int lane)
                        INLINED { return Four{entry(lane), entry(lane + 1), entry(lane + 2), entry(lane + 3)}; };
#if TOKENLOOM_PART_BYTES == 16
  return {{four(0), four(4), four(8), four(12)}};
#else
  const auto eight = [&](int lane) INLINED {
    return __builtin_shufflevector(four(lane), four(lane + 4), 0, 1, 2, 3, 4, 5, 6, 7);
  };
#if TOKENLOOM_PART_BYTES == 32
  return {{pinned(eight(0)), pinned(eight(8))}};
#else
  return {{pinned(__builtin_shufflevector(eight(0), eight(8), 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15))}};
#endif
#endif
}

// Sets bit 3 of the codes of an entry that starts at quad `q` of a block, where their weights are negative.
INLINE U with_signs(Grouping g, U entry, const uint8_t* planes, size_t block, int q) {
  if (g.bits == 1) return entry;
  const U signs = load_words(planes + 64 * (first_sign_plane(g) + block));
  return entry |
         (g.coding == Coding::quads ? move_field(signs, 1, q / 2 + q % 2 * 4, 3) : signs << (3 - q / 2) & 0x88888888u);
}

INLINE U quad_of_octet(U octet, int q) { return move_field(octet, 4, q % 2 * 4, 0); }

// A byte is a fraction in base 3, stored less a half. Multiplying by a power of three brings a digit to the front.
INLINE U trit_quad(const uint8_t* planes, size_t q) {
  static constexpr uint16_t kPowers[] = {1, 3, 9, 27, 81};
  const size_t plane = q < 40 ? q % 8 : q < 60 ? 8 + q % 4 : 12;
  const uint16_t power = kPowers[q < 40 ? q / 8 : q < 60 ? q / 4 - 10 : q - 60];
  U digits = load_words(planes + 64 * plane);
  UNROLL for (int p = 0; p < kParts; ++p) {
    const Wrapping pairs = (Wrapping)digits.part[p];
    const SignedBytes fraction = (SignedBytes)((pairs * power & 0xff) | (pairs & 0xff00) * power);
    digits.part[p] = (Words)(-((fraction > 85 - 128) + (fraction > 170 - 128)));
  }
  return digits;
}

// The values of a group's quad `q`, as `Codes::quad` gives them.
inline U coded_quad(const Matrix& m, const uint8_t* planes, int q) {
  const Grouping g = kGroupings[m.grouping];
  if (g.coding == Coding::trits) return look_up(m.table, trit_quad(planes, q));
  const int entry = g.coding == Coding::quads ? q : q / 2;
  uint16_t indices[kPlaneIndices];
  join_indices(g, planes, entry / 4, indices);
  const U codes = with_signs(g, gather(m.codebook, indices + index_at(entry % 4)), planes, q / 8, q % 8);
  return look_up(m.table, g.coding == Coding::quads ? codes : quad_of_octet(codes, q));
}

// The same for a known format, block by block. A block's quads must be asked for in order.
template <int Index>
struct CodedQuads {
  static constexpr Grouping kIs = kGroupings[Index];
  static constexpr int kIndexPlanes = index_planes(kIs);
  static constexpr bool kJoined = kIs.index_bits > 8;
  static_assert(kIs.planes == (kIs.coding == Coding::trits ? 13 : first_sign_plane(kIs) + (kIs.bits > 1 ? 8 : 0)));
  const uint8_t* planes;
  const uint16_t* joined;
  mutable U octet;

  struct Room {
    alignas(64) uint16_t indices[kJoined ? kIndexPlanes * kPlaneIndices : 1];
  };

  INLINE CodedQuads(const uint8_t* first, Room& room) : planes(first), joined(room.indices), octet{} {
    if constexpr (kJoined) {
      UNROLL for (int p = 0; p < kIndexPlanes; ++p) join_indices(kIs, planes, p, room.indices + p * kPlaneIndices);
    }
  }

  INLINE U entry(const Matrix& m, size_t block, int q) const {
    constexpr int kPlanes = kIndexPlanes / 8;  // of a block
    const int e = kIs.coding == Coding::quads ? q : q / 2;
    const U found = kJoined ? gather(m.codebook, joined + block * kPlanes * kPlaneIndices + index_at(e))
                            : gather(m.codebook, planes + 64 * (block * kPlanes + e / 4) + e % 4);
    return with_signs(kIs, found, planes, block, q);
  }

  INLINE U quad(const Matrix& m, size_t block, int q) const {
    if (kIs.coding == Coding::trits) return look_up(m.table, trit_quad(planes, 8 * block + q));
    if (kIs.coding == Coding::quads) return look_up(m.table, entry(m, block, q));
    if (q % 2 == 0) octet = entry(m, block, q);
    return look_up(m.table, quad_of_octet(octet, q));
  }
};

}  // namespace
}  // namespace tokenloom
