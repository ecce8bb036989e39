#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace tokenloom {

struct Isa {
  const char* name;
  Kernels kernels;
  bool supported;  // by this CPU and its operating system
  bool (*enable)() = nullptr;
};

// Every instruction set in this build, simplest first.
const std::vector<Isa>& instruction_sets();

// Refuses a set that is unknown or that this CPU cannot run.
const Kernels& kernels_for(const std::string& name);

}  // namespace tokenloom
