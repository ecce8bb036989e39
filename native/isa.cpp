#include "isa.h"

#include "args.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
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
// Linux lets a process use the tile registers only once it has asked. That raises the least size of a signal stack for
// good, so the request waits until the kernels are wanted.
#if defined(__linux__)
constexpr int kOfferedState = 0x1021, kRequestState = 0x1023, kTileData = 18;

bool has_amx() {
  constexpr unsigned kTilesAndBytes = 3u << 24;
  unsigned eax, ebx, ecx, edx;
  uint64_t offered = ~uint64_t{0};
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx & kTilesAndBytes) == kTilesAndBytes &&
         syscall(SYS_arch_prctl, kOfferedState, &offered) == 0 && (offered >> kTileData & 1);
}

bool enable_amx() { return syscall(SYS_arch_prctl, kRequestState, kTileData) == 0; }
#else
bool has_amx() { return false; }
bool enable_amx() { return false; }
#endif

std::vector<Isa> detect() {
  unsigned eax, ebx, ecx = 0, edx;
  __get_cpuid(1, &eax, &ebx, &ecx, &edx);
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && (ecx & bit_F16C);
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  const bool vbmi = vnni && __builtin_cpu_supports("avx512vbmi");
  const IntegerKernels permuting{small_codebooks_avx512vbmi, integers_avx512vnni.integer_attention};
  const bool avx_vnni = avx2 && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & bit_AVXVNNI);
  return {{"portable", {floats_portable, integers_portable}, true},
          {"avx2", {floats_avx2, integers_avx2}, avx2},
          {"avxvnni", {floats_avx2, integers_avxvnni}, avx_vnni},
          {"avx512bw", {floats_avx512, integers_avx512}, avx512},
          {"avx512vnni", {floats_avx512, integers_avx512vnni}, vnni},
          {"avx512vbmi", {floats_avx512, permuting}, vbmi},
          {"avx512bf16",
           {floats_avx512bf16, vbmi ? permuting : integers_avx512vnni},
           vnni && __builtin_cpu_supports("avx512bf16")},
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
