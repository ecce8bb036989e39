// Stands in for a set of kernels that this CPU cannot run, in the sanitized builds, where each set is slow to compile.
#include "kernels.h"

namespace tokenloom {
extern const Kernels TOKENLOOM_KERNELS{};
}
