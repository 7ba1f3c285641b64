#include <cudaTypedefs.h>
#include <cuda_runtime.h>

#include "cuda/hopper/fragment.cuh"
#include "cuda/hopper/tensor_map.h"

namespace narrowbit::hopper {
namespace {

/// Found at run time, so that the library loads on a machine without a driver.
PFN_cuTensorMapEncodeTiled_v12000 find_encoder() {
  void* function = nullptr;
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

Status encode_as(CUtensorMapDataType type, const char* op, CUtensorMap& map, const void* data,
                 int element_bytes, int64_t columns, std::initializer_list<MapDimension> outer,
                 CUtensorMapL2promotion promotion) {
  constexpr int kMaxRank = 5;
  cuuint64_t extents[kMaxRank] = {static_cast<cuuint64_t>(columns)};
  cuuint64_t strides[kMaxRank] = {};
  cuuint32_t box[kMaxRank] = {static_cast<cuuint32_t>(kPanelRowBytes / element_bytes)};
  constexpr cuuint32_t kSteps[kMaxRank] = {1, 1, 1, 1, 1};
  int rank = 1;
  bool is_empty = data == nullptr || columns == 0;
  for (const MapDimension& dimension : outer) {
    is_empty |= dimension.extent == 0;
    extents[rank] = dimension.extent;
    strides[rank - 1] = dimension.stride_bytes;
    box[rank++] = dimension.box;
  }
  if (is_empty) return {};

  static const auto encode = find_encoder();
  if (encode == nullptr)
    return Status::internal(op, ": the driver has no cuTensorMapEncodeTiled; update it");
  const CUresult result = encode(&map, type, rank, const_cast<void*>(data), extents, strides, box,
                                 kSteps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                 promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result == CUDA_SUCCESS) return {};
  return Status::internal(op, ": cuTensorMapEncodeTiled failed with error ", result);
}

}  // namespace

Status encode_tensor_map(const char* op, CUtensorMap& map, const void* data, int element_bytes,
                         int64_t columns, std::initializer_list<MapDimension> outer,
                         CUtensorMapL2promotion promotion) {
  constexpr CUtensorMapDataType kTypes[] = {CU_TENSOR_MAP_DATA_TYPE_UINT8,
                                            CU_TENSOR_MAP_DATA_TYPE_UINT16,
                                            CU_TENSOR_MAP_DATA_TYPE_FLOAT32};
  return encode_as(kTypes[element_bytes / 2], op, map, data, element_bytes, columns, outer,
                   promotion);
}

Status encode_tf32_map(const char* op, CUtensorMap& map, const void* data, int64_t columns,
                       std::initializer_list<MapDimension> outer) {
  return encode_as(CU_TENSOR_MAP_DATA_TYPE_TFLOAT32, op, map, data, sizeof(float), columns, outer,
                   CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
}

}  // namespace narrowbit::hopper
