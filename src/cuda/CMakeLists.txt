find_package(CUDAToolkit 13 REQUIRED)

# Debian 12's CMake does not know yet that nvcc speaks C++20.
if(CMAKE_VERSION VERSION_LESS 3.25.2)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()

# Each architecture adds megabytes of machine code, which nvcc does not compress unasked.
if(CMAKE_CUDA_ARCHITECTURES MATCHES ";")
  add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--compress-mode=size;-Xfatbin=-compress-all>")
endif()

add_library(narrowbit_cuda STATIC attention/ampere/attention.cc attention/ampere/backward.cu
                                  attention/ampere/forward.cu
                                  attention/row_stats.cu attention/tile_map.cu
                                  fused/fused.cu fused/norm.cu fused/norm_cast.cu fused/rotary.cu
                                  fused/heads_grad.cu fused/swiglu_amax.cu fused/usual_norm.cu
                                  gemm/ampere/ragged_matmul.cu
                                  gemm/crop.cu gemm/cublaslt.cc gemm/few_rows/matmul.cc gemm/matmul.cu
                                  gemm/value_product.cc loss/cross_entropy.cu quantize/amax.cu
                                  quantize/dequantize.cu quantize/quantize.cu quantize/recast.cu
                                  fused/gathered.cu fused/streamed.cu fused/activation_cast.cu
                                  fused/band_sums.cu fused/square_sources.cu
                                  quantize/squares.cu quantize/state.cu
                                  routing/place.cu routing/top_k.cu)
target_link_libraries(narrowbit_cuda PUBLIC narrowbit_core CUDA::cudart_static CUDA::cublasLt)
set_target_properties(narrowbit_cuda PROPERTIES CUDA_STANDARD 20 CUDA_VISIBILITY_PRESET hidden)
target_compile_options(narrowbit_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--threads=0>")

# wgmma exists on sm_90a alone, so these kernels have that one target whatever the others are.
add_library(narrowbit_hopper OBJECT attention/hopper/attention.cu
            attention/hopper/band/backward.cu attention/hopper/band/forward.cu
            attention/hopper/bias.cu attention/hopper/decode.cu attention/hopper/forward.cu
            attention/hopper/float32/backward.cu attention/hopper/float32/forward.cu
            attention/hopper/float32/staged.cu
            attention/hopper/key_grads.cu attention/hopper/mask_tiles.cu
            attention/hopper/merge_splits.cu attention/hopper/query_grad.cu
            attention/hopper/tensor_maps.cu gemm/hopper/fold.cu gemm/hopper/fold_in_place.cu
            gemm/hopper/kernel.cu gemm/hopper/matmul.cu hopper/tensor_map.cu
            gemm/hopper/swiglu.cu gemm/hopper/transposing.cu
            gemm/few_rows/kernel.cu gemm/few_rows/stage_rows.cu
            gemm/hopper/powers.cu loss/head_loss.cu)
target_link_libraries(narrowbit_hopper PRIVATE narrowbit_core)
set_target_properties(narrowbit_hopper PROPERTIES CUDA_STANDARD 20 CUDA_VISIBILITY_PRESET hidden
                                                  CUDA_ARCHITECTURES OFF)
target_compile_options(narrowbit_hopper PRIVATE -gencode=arch=compute_90a,code=sm_90a)
target_sources(narrowbit_cuda PRIVATE $<TARGET_OBJECTS:narrowbit_hopper>)
