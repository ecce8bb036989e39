// The types of one hardware vector, a "part" of the 16 virtual lanes.
//
// An isa_*.h header sets the width, includes this, and defines over these types:
//   fma                      fused multiply-add
//   from_halves, to_halves   float16 in memory, rounding to nearest even
//   from_bytes, shorts_from_bytes   unsigned bytes in memory to lanes; signed ones to pairs of 16-bit integers
//   to_bytes, to_shorts      lanes to signed integers in memory, which they must fit
//   dot_shorts               adds to each lane its pair of 16-bit integers times a pair in memory, exactly
//   look_up                  each byte replaced by its entry in a 16-byte table
//   dot<Bits>                adds to each lane its 4 bytes of each of dot_quads(Bits) code vectors times 4 signed
//                            bytes, exactly. With kSignedBytes, 8-bit codes come with their top bit flipped and count
//                            as signed.
//   dot_class(bits)          the Bits that serves codes of that width
//   narrow_quads(Bits)       if not 0, `dot` keeps two 16-bit sums a lane, good for so many quads, which `widen` adds
// and the register tile sizes, which change speed and never results.
//
// Everything under kernels/ has internal linkage and uses no library templates: see kernels.h.
#pragma once

#include "kernels.h"

#define INLINE inline __attribute__((always_inline))
#define INLINED __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

namespace tokenloom {
namespace {

typedef float Floats __attribute__((vector_size(TOKENLOOM_PART_BYTES)));
typedef uint32_t Words __attribute__((vector_size(TOKENLOOM_PART_BYTES)));
typedef int32_t Ints __attribute__((vector_size(TOKENLOOM_PART_BYTES)));
typedef int16_t Shorts __attribute__((vector_size(TOKENLOOM_PART_BYTES)));
typedef uint16_t Wrapping __attribute__((vector_size(TOKENLOOM_PART_BYTES)));  // shorts that may overflow
typedef int8_t SignedBytes __attribute__((vector_size(TOKENLOOM_PART_BYTES)));
typedef uint8_t Bytes __attribute__((vector_size(TOKENLOOM_PART_BYTES)));

constexpr int kPartLanes = TOKENLOOM_PART_BYTES / 4;
constexpr int kParts = kLanes / kPartLanes;

template <class T>
INLINE T read(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void write(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

// The same value, in a register, but the compiler no longer knows it. So it can neither drop the arithmetic that made
// it, nor regroup a chain of additions, which keeps more values alive than there are registers.
template <class Part>
INLINE Part pinned(Part x) {
#if defined(__x86_64__)
  asm volatile("" : "+v"(x));
#else
  asm volatile("" : "+w"(x));
#endif
  return x;
}

}  // namespace
}  // namespace tokenloom
