// Runs a set of kernels on a CPU that lacks one of its instructions: vdpbf16ps on AVX-512, or AVX-VNNI's dot products
// on AVX2. Each use traps, and the handler does what Intel's manual specifies to the saved registers.
#if defined(__x86_64__) && defined(__linux__)
#include <cpuid.h>
#include <signal.h>
#include <ucontext.h>
#include <xmmintrin.h>

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <initializer_list>

namespace {

// The parts of the XSAVE area that hold vector registers.
enum Component { kXmm = 1, kYmmHigh = 2, kZmmHigh = 6, kZmm16 = 7 };
unsigned offsets[8], sizes[8];

// A component that is all zeros may be left unwritten, with its bit clear.
uint8_t* component(uint8_t* area, Component index) {
  uint64_t& present = *reinterpret_cast<uint64_t*>(area + 512);
  if (!(present >> index & 1)) std::memset(area + offsets[index], 0, sizes[index]);
  present |= uint64_t{1} << index;
  return area + offsets[index];
}

uint32_t& lane(uint8_t* area, int zmm, int i) {
  uint8_t* at = zmm >= 16 ? component(area, kZmm16) + 64 * (zmm - 16) + 4 * i
                : i < 4   ? component(area, kXmm) + 16 * zmm + 4 * i
                : i < 8   ? component(area, kYmmHigh) + 16 * zmm + 4 * (i - 4)
                          : component(area, kZmmHigh) + 32 * zmm + 4 * (i - 8);
  return *reinterpret_cast<uint32_t*>(at);
}

// EVEX.512.F3.0F38.W0 52 /r, with three registers and no mask
bool vdpbf16ps(const uint8_t* code, uint8_t* area) {
  if (code[0] != 0x62 || (code[1] & 15) != 2 || (code[2] & 0x87) != 6 || (code[3] & 0xf7) != 0x40 || code[4] != 0x52 ||
      code[5] < 0xc0) {
    return false;
  }
  const int sum = (code[5] >> 3 & 7) | (~code[1] >> 4 & 8) | (~code[1] & 16);
  const int a = (~code[2] >> 3 & 15) | (~code[3] << 1 & 16), b = (code[5] & 7) | (~code[1] >> 2 & 24);
  _mm_setcsr(0x9fc0);  // the instruction always flushes subnormals; returning restores the mode
  for (int i = 0; i < 16; ++i) {
    const uint32_t x = lane(area, a, i), y = lane(area, b, i);
    float total = std::bit_cast<float>(lane(area, sum, i));
    total = std::fmaf(std::bit_cast<float>(x & 0xffff0000), std::bit_cast<float>(y & 0xffff0000), total);
    total = std::fmaf(std::bit_cast<float>(x << 16), std::bit_cast<float>(y << 16), total);
    lane(area, sum, i) = std::bit_cast<uint32_t>(total);
  }
  return true;
}

// vpdpbusd and vpdpwssd: VEX.256.66.0F38.W0 50 /r and 52 /r, with three registers
bool vnni(const uint8_t* code, uint8_t* area) {
  if (code[0] != 0xc4 || (code[1] & 31) != 2 || (code[2] & 0x87) != 5 || (code[3] | 2) != 0x52 || code[4] < 0xc0) {
    return false;
  }
  const int sum = (code[4] >> 3 & 7) | (~code[1] >> 4 & 8);
  const int a = ~code[2] >> 3 & 15, b = (code[4] & 7) | (~code[1] >> 2 & 8);
  for (int i = 0; i < 8; ++i) {
    const uint32_t x = lane(area, a, i), y = lane(area, b, i);
    uint32_t& total = lane(area, sum, i);
    if (code[3] == 0x50) {
      for (int shift : {0, 8, 16, 24}) total += static_cast<uint8_t>(x >> shift) * static_cast<int8_t>(y >> shift);
    } else {
      for (int shift : {0, 16}) total += static_cast<int16_t>(x >> shift) * static_cast<int16_t>(y >> shift);
    }
  }
  return true;
}

void on_illegal_instruction(int, siginfo_t*, void* context) {
  mcontext_t& machine = static_cast<ucontext_t*>(context)->uc_mcontext;
  const auto* code = reinterpret_cast<const uint8_t*>(machine.gregs[REG_RIP]);
  auto* area = reinterpret_cast<uint8_t*>(machine.fpregs);
  const int length = vdpbf16ps(code, area) ? 6 : vnni(code, area) ? 5 : 0;
  if (!length) std::abort();
  machine.gregs[REG_RIP] += length;
}

}  // namespace

void emulate_instructions() {
  unsigned unused;
  offsets[kXmm] = 160;
  sizes[kXmm] = 256;
  for (int index : {kYmmHigh, kZmmHigh, kZmm16}) __cpuid_count(13, index, sizes[index], offsets[index], unused, unused);
  struct sigaction action = {};
  action.sa_sigaction = on_illegal_instruction;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGILL, &action, nullptr);
}
#else
void emulate_instructions() {}
#endif
