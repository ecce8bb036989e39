# The toolchain for Windows: the Clang of the package ziglang, which pip installs for the build. It brings its own
# headers and C++ library, so Visual Studio is not needed.
list(APPEND CMAKE_TRY_COMPILE_PLATFORM_VARIABLES ZIG)
if(NOT ZIG)
  execute_process(COMMAND "${Python_EXECUTABLE}" -X utf8 -c "import ziglang; print(ziglang.__path__[0], end='')"
                  OUTPUT_VARIABLE folder ENCODING UTF-8 COMMAND_ERROR_IS_FATAL ANY)
  file(TO_CMAKE_PATH "${folder}" folder)
  find_program(ZIG zig PATHS "${folder}" NO_DEFAULT_PATH REQUIRED)
endif()

# Without a target, Zig builds for the very CPU that it runs on. It compiles its libraries for each choice of the other
# two flags, which takes minutes, so CMake's trial programs get them too.
set(CMAKE_CXX_COMPILER "${ZIG}" c++ -target x86_64-windows-gnu -O3 -g0)
set(CMAKE_AR "${ZIG}" CACHE FILEPATH "")
set(CMAKE_CXX_CREATE_STATIC_LIBRARY "<CMAKE_AR> ar rcs <TARGET> <OBJECTS>")
set(CMAKE_LINK_DEPENDS_USE_LINKER OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
