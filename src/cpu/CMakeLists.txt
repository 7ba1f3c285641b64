add_library(narrowbit_cpu STATIC amax.cc cast.cc dequantize.cc parallel.cc quantize.cc tile.cc)
target_link_libraries(narrowbit_cpu PUBLIC narrowbit_core)
# Neither flag changes a value. They honour `omp simd`, and let the compiler turn the scalar rules'
# conditions into selects, since nobody reads the floating-point exception flags.
target_compile_options(narrowbit_cpu PRIVATE -fopenmp-simd -fno-trapping-math)
