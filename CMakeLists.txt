cmake_minimum_required(VERSION 3.18)
project(tapeline LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(Threads REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS native/core/*.cpp native/gpu/*.cpp native/kernel/*.cpp
  native/python/*.cpp)
Python_add_library(_native MODULE WITH_SOABI ${sources})
target_include_directories(_native PRIVATE native)
target_compile_options(_native PRIVATE -Wall -fno-plt -fno-strict-aliasing)
# Most of each file's compile time is these.
target_precompile_headers(_native PRIVATE <algorithm> <atomic> <condition_variable> <deque> <map>
  <memory> <mutex> <optional> <span> <string> <thread> <unordered_map> <vector>)
target_link_libraries(_native PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

# A Python too new for the script is too new for cpython.h, and then the table is not used.
set(write_opcodes ${PROJECT_SOURCE_DIR}/native/python/write_opcodes.py)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${write_opcodes})
execute_process(COMMAND ${Python_EXECUTABLE} ${write_opcodes} ${PROJECT_BINARY_DIR}/opcodes.inc)
target_include_directories(_native PRIVATE ${PROJECT_BINARY_DIR})

# NVTX is only headers. They come from the nvidia-nvtx wheel, or else from a CUDA toolkit. Without
# them everything else still works, and asking for NVTX is an error.
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import nvidia; print(*nvidia.__path__, sep=';', end='')"
  OUTPUT_VARIABLE nvidia_wheels ERROR_QUIET)
unset(nvtx_headers CACHE)  # an isolated build's wheels are gone by the next build
find_path(nvtx_headers nvtx3/nvToolsExt.h
  HINTS ${nvidia_wheels} ENV CUDA_HOME PATHS /usr/local/cuda
  PATH_SUFFIXES cu13/include nvtx/include include)
if(nvtx_headers)
  target_include_directories(_native SYSTEM PRIVATE ${nvtx_headers})
endif()

# An operator's path crosses several files, and must be inlined across them.
include(CheckIPOSupported)
check_ipo_supported(RESULT can_link_time_optimize)
set_target_properties(_native PROPERTIES
  INTERPROCEDURAL_OPTIMIZATION_RELEASE ${can_link_time_optimize})

install(TARGETS _native DESTINATION tapeline)
# The shim is compiled on the user's machine, against the user's torch.
install(DIRECTORY native/torch DESTINATION tapeline/shim_source)
install(FILES native/core/format.h native/core/hash.h DESTINATION tapeline/shim_source/core)
