cmake_minimum_required(VERSION 3.25)
project(narrowbit_example LANGUAGES CXX)

find_package(narrowbit 0.2 REQUIRED)

add_executable(example main.cc cpu.cc)
target_link_libraries(example PRIVATE narrowbit::cpu)
if(TARGET narrowbit::cuda)
  target_sources(example PRIVATE gpu.cc)
  target_link_libraries(example PRIVATE narrowbit::cuda)
  target_compile_definitions(example PRIVATE EXAMPLE_HAS_CUDA)
endif()
