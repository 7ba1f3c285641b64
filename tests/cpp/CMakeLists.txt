find_package(GTest REQUIRED)
find_package(Threads REQUIRED)
include(GoogleTest)

add_executable(
  narrowbit_tests
  amax_test.cc
  attention_test.cc
  checks_test.cc
  codes_test.cc
  cpu_arithmetic_test.cc
  cpu_test.cc
  dequantize_test.cc
  dropout_test.cc
  fused_checks_test.cc
  grouped_cast_test.cc
  hadamard_test.cc
  hopper_plan_test.cc
  layout_test.cc
  matmul_plan_test.cc
  quantize_test.cc
  random_test.cc
  scales_test.cc
  visibility_test.cc
  support/array.cc
  support/attention_oracle.cc
  support/attention_problem.cc
  support/cpu_backend.cc
  support/oracle.cc)
target_include_directories(narrowbit_tests PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(narrowbit_tests PRIVATE narrowbit_cpu GTest::gmock GTest::gtest_main
                                              Threads::Threads)
# Designated initializers leave members at their defaults on purpose.
target_compile_options(narrowbit_tests PRIVATE -Wno-missing-field-initializers)
# Attention's oracle is the slowest part of the tests.
set_source_files_properties(support/attention_oracle.cc PROPERTIES COMPILE_OPTIONS -fopenmp-simd)

if(TARGET narrowbit_cuda)
  target_sources(narrowbit_tests PRIVATE ragged_matmul_test.cc support/ragged_problem.cc)
  target_sources(narrowbit_tests PRIVATE folding_test.cc matmul_test.cc shared_scales_test.cc
                                         support/cuda_backend.cc)
  target_link_libraries(narrowbit_tests PRIVATE narrowbit_cuda)
  target_compile_definitions(narrowbit_tests PRIVATE NARROWBIT_TEST_CUDA)
endif()

gtest_discover_tests(narrowbit_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES)
