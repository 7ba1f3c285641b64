cmake_minimum_required(VERSION 3.25)
file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version ${version_line})
project(narrowbit VERSION ${version} LANGUAGES CXX)

set(NARROWBIT_CUDA AUTO CACHE STRING "Build the CUDA library: ON, OFF, or AUTO if nvcc is found")
option(NARROWBIT_XLA "Build the XLA FFI handlers that the Python package loads" OFF)
option(NARROWBIT_TESTS "Build the C++ tests" OFF)
option(NARROWBIT_SANITIZE "Run the C++ tests' host code under ASan and UBSan" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# The formats are defined one rounded operation at a time, so no product may fuse into a sum.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-ffp-contract=off>")

include(cmake/sanitizers.cmake)

add_subdirectory(src/core)
add_subdirectory(src/cpu)

if(NARROWBIT_CUDA STREQUAL AUTO)
  include(CheckLanguage)
  check_language(CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    set(NARROWBIT_CUDA OFF)
  endif()
endif()
if(NARROWBIT_CUDA)
  set(CMAKE_CUDA_ARCHITECTURES 80-real 89-real 90-real 100 120-real CACHE STRING "GPU targets")
  enable_language(CUDA)
  add_subdirectory(src/cuda)
endif()

include(cmake/package.cmake)

if(NARROWBIT_XLA)
  add_subdirectory(src/xla)
endif()

if(NARROWBIT_TESTS)
  find_package(GTest QUIET)
  if(NOT GTest_FOUND)
    message(NOTICE "Downloading GoogleTest. Offline, install it instead: "
                   "on Debian and Ubuntu, the packages libgtest-dev and libgmock-dev.")
    include(FetchContent)
    FetchContent_Declare(GTest SYSTEM OVERRIDE_FIND_PACKAGE
      URL https://github.com/google/googletest/releases/download/v1.17.0/googletest-1.17.0.tar.gz
      URL_HASH SHA256=65fab701d9829d38cb77c14acdc431d2108bfdbf8979e40eb8ae567edf10b27c)
  endif()
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
