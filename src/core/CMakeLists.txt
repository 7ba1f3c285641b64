add_library(narrowbit_core STATIC attention_checks.cc checks.cc fused_checks.cc hopper_plan.cc
                                  matmul_plan.cc ragged_plan.cc)
target_include_directories(narrowbit_core PUBLIC ${PROJECT_SOURCE_DIR}/include
                                                 ${PROJECT_SOURCE_DIR}/src)
