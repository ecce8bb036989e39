#include "isa.h"

#include "args.h"

#if defined(__x86_64__)
#include <cpuid.h>
#if defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>
#endif
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#else
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace tokenloom {

extern const FloatKernels floats_portable, floats_avx2, floats_avx512, floats_avx512bf16, floats_neon;
extern const IntegerKernels integers_portable, integers_avx2, integers_avxvnni, integers_avx512, integers_avx512vnni,
    integers_neon, integers_i8mm;
extern const Multiplier small_codebooks_avx512vbmi, tiles_amx;

namespace {

#if defined(__x86_64__)
struct Cpuid {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;

  Cpuid(unsigned leaf, unsigned part) { __get_cpuid_count(leaf, part, &eax, &ebx, &ecx, &edx); }
};

bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

// Linux lets a process use the tile registers only once it has asked. That raises the least size of a signal stack for
// good, so the request waits until the kernels are wanted.
#if defined(__linux__)
constexpr int kOfferedState = 0x1021, kRequestState = 0x1023, kTileData = 18;

bool has_amx() {
  constexpr unsigned kTilesAndBytes = 3u << 24;
  uint64_t offered = ~uint64_t{0};
  return has_all(Cpuid(7, 0).edx, kTilesAndBytes) && syscall(SYS_arch_prctl, kOfferedState, &offered) == 0 &&
         (offered >> kTileData & 1);
}

bool enable_amx() { return syscall(SYS_arch_prctl, kRequestState, kTileData) == 0; }
#else
bool has_amx() { return false; }
bool enable_amx() { return false; }
#endif

// Reads CPUID itself, since the library behind __builtin_cpu_supports is not in every toolchain.
std::vector<Isa> detect() {
  constexpr unsigned kYmmState = 0x06, kZmmState = 0xe6;
  const Cpuid basic(1, 0), extended(7, 0);
  const unsigned newest = extended.eax >= 1 ? Cpuid(7, 1).eax : 0;
  unsigned saved = 0;  // the registers that the system keeps for each thread
  if (basic.ecx & bit_OSXSAVE) asm volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
  const bool avx2 =
      has_all(saved, kYmmState) && has_all(basic.ecx, bit_AVX | bit_FMA | bit_F16C) && (extended.ebx & bit_AVX2);
  const bool avx512 = avx2 && has_all(saved, kZmmState) &&
                      has_all(extended.ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
  const bool vnni = avx512 && (extended.ecx & bit_AVX512VNNI);
  const bool vbmi = vnni && (extended.ecx & bit_AVX512VBMI);
  const IntegerKernels permuting{small_codebooks_avx512vbmi, integers_avx512vnni.integer_attention};
  const bool avx_vnni = avx2 && (newest & bit_AVXVNNI);
  return {{"portable", {floats_portable, integers_portable}, true},
          {"avx2", {floats_avx2, integers_avx2}, avx2},
          {"avxvnni", {floats_avx2, integers_avxvnni}, avx_vnni},
          {"avx512bw", {floats_avx512, integers_avx512}, avx512},
          {"avx512vnni", {floats_avx512, integers_avx512vnni}, vnni},
          {"avx512vbmi", {floats_avx512, permuting}, vbmi},
          {"avx512bf16", {floats_avx512bf16, vbmi ? permuting : integers_avx512vnni}, vnni && (newest & bit_AVX512BF16)},
          {"amx", {floats_avx512, {tiles_amx, permuting.integer_attention}}, vbmi && has_amx(), enable_amx}};
}
#else
#if defined(__APPLE__)
bool has_feature(const char* name) {
  int present = 0;
  size_t size = sizeof present;
  return sysctlbyname(name, &present, &size, nullptr, 0) == 0 && present;
}
#endif

std::vector<Isa> detect() {
#if defined(__APPLE__)
  const bool dot = has_feature("hw.optional.arm.FEAT_DotProd"), matrix = has_feature("hw.optional.arm.FEAT_I8MM");
#else
  constexpr int kI8mm = 1 << 13;  // older headers lack it
  const bool dot = getauxval(AT_HWCAP) & HWCAP_ASIMDDP, matrix = getauxval(AT_HWCAP2) & kI8mm;
#endif
  return {{"portable", {floats_portable, integers_portable}, true},
          {"neon", {floats_neon, integers_neon}, dot},
          {"i8mm", {floats_neon, integers_i8mm}, dot && matrix}};
}
#endif

}  // namespace

const std::vector<Isa>& instruction_sets() {
  static const std::vector<Isa> sets = detect();
  return sets;
}

const Kernels& kernels_for(const std::string& name) {
  for (const Isa& isa : instruction_sets()) {
    if (name != isa.name) continue;
    require(isa.supported, name, "this CPU cannot run that instruction set");
    require(!isa.enable || isa.enable(), name, "the system does not let this process use that instruction set");
    return isa.kernels;
  }
  refuse(name, "unknown instruction set");
}

}  // namespace tokenloom
