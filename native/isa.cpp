#include "isa.h"

#include "args.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#else
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace tokenloom {

extern const Kernels kernels_portable, kernels_avx2, kernels_avx512bw, kernels_avx512vnni, kernels_avx512bf16,
    kernels_neon;

namespace {

#if defined(__x86_64__)
std::vector<Isa> detect() {
  unsigned eax, ebx, ecx = 0, edx;
  __get_cpuid(1, &eax, &ebx, &ecx, &edx);
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && (ecx & bit_F16C);
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  return {{"portable", &kernels_portable, true},
          {"avx2", &kernels_avx2, avx2},
          {"avx512bw", &kernels_avx512bw, avx512},
          {"avx512vnni", &kernels_avx512vnni, vnni},
          {"avx512bf16", &kernels_avx512bf16, vnni && __builtin_cpu_supports("avx512bf16")}};
}
#else
bool has_dot_product() {
#if defined(__APPLE__)
  int present = 0;
  size_t size = sizeof present;
  return sysctlbyname("hw.optional.arm.FEAT_DotProd", &present, &size, nullptr, 0) == 0 && present;
#else
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#endif
}

std::vector<Isa> detect() { return {{"portable", &kernels_portable, true}, {"neon", &kernels_neon, has_dot_product()}}; }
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
    return *isa.kernels;
  }
  refuse(name, "unknown instruction set");
}

}  // namespace tokenloom
