cmake_minimum_required(VERSION 3.18)
project(tokenloom LANGUAGES CXX)

if((CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 12) OR
   (CMAKE_CXX_COMPILER_ID MATCHES Clang AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 14))
  message(FATAL_ERROR "Tokenloom needs GCC 12 or Clang 14, or later, not ${CMAKE_CXX_COMPILER_ID} "
                      "${CMAKE_CXX_COMPILER_VERSION}. Install one and name it, as in CXX=g++-12")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
find_package(Threads REQUIRED)

# Same bits: the compiler may neither fuse nor reorder float arithmetic. Scratch memory is reused as several types.
add_library(settings INTERFACE)
target_compile_options(settings INTERFACE -fno-fast-math -ffp-contract=off -fno-math-errno -fno-strict-aliasing -Wall -Wextra)
target_include_directories(settings INTERFACE native)

add_library(core STATIC
  native/isa.cpp native/matrix.cpp native/pool.cpp native/program.cpp
  native/ops/attention.cpp native/ops/linear.cpp native/ops/pack.cpp native/ops/per_head.cpp native/ops/positions.cpp
  native/ops/recurrent.cpp native/ops/experts.cpp native/ops/outliers.cpp native/ops/product.cpp native/ops/adapters.cpp
  native/ops/limits.cpp native/ops/pooling.cpp native/ops/ports.cpp native/ops/rows.cpp native/ops/sample.cpp native/ops/sampler.cpp)
target_link_libraries(core PUBLIC settings Threads::Threads)

# The kernels are compiled once per instruction set. Nothing else may use more than the platform's baseline.
function(add_kernels kind isa)
  set(target ${kind}_${isa})
  add_library(${target} OBJECT native/kernels/${kind}.cpp)
  target_link_libraries(${target} PRIVATE settings)
  target_compile_definitions(${target} PRIVATE TOKENLOOM_TABLE=${target})
  # GCC 12 warns about the undefined registers inside its own intrinsics.
  target_compile_options(${target} PRIVATE ${ARGN} -Wno-psabi
    $<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized -Wno-maybe-uninitialized>)
  target_sources(core PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()

add_kernels(floats portable -DTOKENLOOM_PORTABLE)
add_kernels(integers portable -DTOKENLOOM_PORTABLE)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_kernels(floats avx2 ${avx2})
  add_kernels(floats avx512 ${avx512})
  add_kernels(floats avx512bf16 ${avx512} -mavx512bf16)
  add_kernels(integers avx2 ${avx2})
  add_kernels(integers avxvnni ${avx2} -mavxvnni -DTOKENLOOM_AVX_VNNI)
  add_kernels(integers avx512 ${avx512})
  add_kernels(integers avx512vnni ${avx512} -mavx512vnni)
  add_kernels(small_codebooks avx512vbmi ${avx512} -mavx512vnni -mavx512vbmi)
  add_kernels(tiles amx ${avx512} -mavx512vnni -DTOKENLOOM_AMX)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_kernels(floats neon -march=armv8.2-a+dotprod)
  add_kernels(integers neon -march=armv8.2-a+dotprod)
  add_kernels(integers i8mm -march=armv8.2-a+dotprod+i8mm)
else()
  message(FATAL_ERROR "Tokenloom supports x86-64 and 64-bit Arm, not ${CMAKE_SYSTEM_PROCESSOR}")
endif()

if(SKBUILD)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_native STABLE_ABI NOSTRIP NB_SUPPRESS_WARNINGS native/module.cpp)
  target_link_libraries(_native PRIVATE core)
  install(TARGETS _native LIBRARY DESTINATION tokenloom)
else()
  # Runs programs for the tests where Python cannot: under emulators and sanitizers.
  add_executable(replay tests/native/replay.cpp tests/native/emulate_instructions.cpp)
  target_link_libraries(replay PRIVATE core)
  # Sanitized kernels are slow to compile, which is wasted on those that this CPU cannot run.
  if(UNSANITIZED)
    get_directory_property(targets BUILDSYSTEM_TARGETS)
    list(FILTER targets INCLUDE REGEX "_(${UNSANITIZED})$")
    foreach(target ${targets})
      target_compile_options(${target} PRIVATE -fno-sanitize=all -g0)
    endforeach()
  endif()
  if(BOCHS_ROM)
    enable_language(ASM)
    add_executable(bochs_rom tests/native/bochs_rom.S)
    target_link_options(bochs_rom PRIVATE -nostdlib LINKER:--oformat=binary,--build-id=none,--entry=0)
  endif()
endif()
