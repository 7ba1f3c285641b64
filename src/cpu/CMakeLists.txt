set(attention_sources attention/backward.cc attention/forward.cc attention/pairs.cc
                      attention/product.cc attention/tiles.cc attention/workspace.cc)
add_library(narrowbit_cpu STATIC amax.cc cast.cc cross_entropy.cc dequantize.cc fused.cc norm.cc
                                 parallel.cc quantize.cc rotary.cc tile.cc ${attention_sources})
target_link_libraries(narrowbit_cpu PUBLIC narrowbit_core)
# Neither flag changes a value. They honour `omp simd`, and let the compiler turn the scalar rules'
# conditions into selects, since nobody reads the floating-point exception flags.
target_compile_options(narrowbit_cpu PRIVATE -fopenmp-simd -fno-trapping-math)
# Attention, unlike the casts, is held to an error bound, and fused multiply-adds double its speed.
set_source_files_properties(${attention_sources} PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)
# Its sums stay in registers only then, which halves the time of the sanitized tests.
set_property(SOURCE attention/product.cc APPEND PROPERTY COMPILE_OPTIONS -O3)
add_sanitized_copy(narrowbit_cpu)
