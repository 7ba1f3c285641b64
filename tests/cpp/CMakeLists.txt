find_package(GTest REQUIRED)
find_package(Threads REQUIRED)

# The oracles take most of the tests' time, so they alone are fully optimized and never sanitized.
add_library(narrowbit_oracles OBJECT support/array.cc support/attention_oracle.cc support/oracle.cc)
target_include_directories(narrowbit_oracles PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(narrowbit_oracles PUBLIC narrowbit_core GTest::gmock)
target_compile_options(narrowbit_oracles PRIVATE -fopenmp-simd)
# Designated initializers leave members at their defaults on purpose.
target_compile_options(narrowbit_oracles PUBLIC -Wno-missing-field-initializers)

add_executable(
  narrowbit_tests
  amax_test.cc
  attention_test.cc
  checks_test.cc
  codes_test.cc
  cpu_arithmetic_test.cc
  cpu_test.cc
  cross_entropy_test.cc
  dequantize_test.cc
  dropout_test.cc
  few_rows_plan_test.cc
  fused_checks_test.cc
  grouped_cast_test.cc
  guess_test.cc
  hadamard_test.cc
  head_loss_plan_test.cc
  hopper_plan_test.cc
  layout_test.cc
  matmul_plan_test.cc
  quantize_test.cc
  random_test.cc
  rotary_test.cc
  scales_test.cc
  visibility_test.cc
  support/attention_problem.cc
  support/cpu_backend.cc)
target_link_libraries(narrowbit_tests PRIVATE narrowbit_cpu narrowbit_oracles GTest::gtest_main
                                              Threads::Threads)
# The rest takes longer to compile than to run.
target_compile_options(narrowbit_tests PRIVATE -Og)
target_precompile_headers(narrowbit_tests PRIVATE <gmock/gmock.h> <cmath> <random>)

if(NARROWBIT_SANITIZE)
  # The linker prefers objects to the members of a library.
  target_link_libraries(narrowbit_tests PRIVATE narrowbit_core_sanitized narrowbit_cpu_sanitized)
endif()

if(TARGET narrowbit_cuda)
  target_sources(narrowbit_tests PRIVATE attention_plan_test.cc few_rows_test.cc
                                         ragged_matmul_test.cc support/ragged_problem.cc)
  target_sources(narrowbit_tests PRIVATE folding_test.cc matmul_test.cc shared_scales_test.cc
                                         support/cuda_backend.cc)
  target_link_libraries(narrowbit_tests PRIVATE narrowbit_cuda)
  target_compile_definitions(narrowbit_tests PRIVATE NARROWBIT_TEST_CUDA)
endif()

# A process takes longer to start than most tests take to run, so each runs a share of them.
set(shards 16)
foreach(number RANGE 1 ${shards})
  math(EXPR index "${number} - 1")
  add_test(NAME shard_${number} COMMAND narrowbit_tests --gtest_brief=1)
  set_property(TEST shard_${number} PROPERTY ENVIRONMENT GTEST_TOTAL_SHARDS=${shards}
                                                         GTEST_SHARD_INDEX=${index})
endforeach()
