#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace tokenloom {

// While it lives, this thread rounds to nearest, flushes subnormals and traps nothing.
class FloatMode {
 public:
  FloatMode() : saved_(read()) { write(kFlushing); }
  ~FloatMode() { write(saved_); }
  FloatMode(const FloatMode&) = delete;
  FloatMode& operator=(const FloatMode&) = delete;

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kFlushing = 0x9fc0;  // MXCSR: FTZ, DAZ and every exception masked
  static uint64_t read() { return _mm_getcsr(); }
  static void write(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
  static constexpr uint64_t kFlushing = 1 << 24;  // FPCR.FZ
  static uint64_t read() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
#error "Tokenloom supports x86-64 and 64-bit Arm"
#endif
  uint64_t saved_;
};

}  // namespace tokenloom
