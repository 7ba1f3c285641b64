#include <cudaTypedefs.h>

#include "cuda/attention/hopper/setup.cuh"
#include "cuda/attention/hopper/tiles.cuh"

namespace narrowbit::hopper {
namespace {

/// Found at run time, so that the library loads on a machine without a driver.
PFN_cuTensorMapEncodeTiled_v12000 find_encoder() {
  void* function = nullptr;
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

/// `shape` is [batch, length, heads, width]. An empty array gets no map, since nothing loads it.
Status encode_heads(CUtensorMap& map, const void* data, const Shape& shape, int rows,
                    int pack_shift) {
  static const auto encode = find_encoder();
  if (data == nullptr || shape.size() == 0) return {};
  if (encode == nullptr)
    return Status::internal(kOp, ": the driver has no cuTensorMapEncodeTiled; update it");
  const auto extent = [](int64_t value) { return static_cast<cuuint64_t>(value); };
  const cuuint64_t extents[] = {extent(shape.columns), extent(shape.rows), extent(shape.batch),
                                extent(shape.tensors)};
  const cuuint64_t strides[] = {2 * extents[0], 2 * extents[0] * extents[1],
                                2 * extents[0] * extents[1] * extents[2]};
  const cuuint32_t box[] = {kPanelWidth, 1U << pack_shift,
                            static_cast<cuuint32_t>(rows) >> pack_shift, 1};
  const cuuint32_t steps[] = {1, 1, 1, 1};
  const CUresult result =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, const_cast<void*>(data), extents, strides,
             box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result == CUDA_SUCCESS) return {};
  return Status::internal(kOp, ": cuTensorMapEncodeTiled failed with error ", result);
}

}  // namespace

Status TensorMaps::encode(const AttentionInputs& inputs, const void* out_grad_data, int pack_shift,
                          int query_rows, int key_rows) {
  const AttentionSpec& spec = inputs.spec;
  const auto of_queries = [&](CUtensorMap& map, const void* data, int64_t width) {
    return encode_heads(map, data, {spec.batch, spec.queries, spec.query_heads, width}, query_rows,
                        pack_shift);
  };
  const auto of_keys = [&](CUtensorMap& map, const void* data, int64_t width) {
    return encode_heads(map, data, {spec.batch, spec.keys, spec.key_heads, width}, key_rows, 0);
  };
  NARROWBIT_RETURN_IF_ERROR(of_queries(query, inputs.query, spec.key_width));
  NARROWBIT_RETURN_IF_ERROR(of_queries(out_grad, out_grad_data, spec.value_width));
  NARROWBIT_RETURN_IF_ERROR(of_keys(key, inputs.key, spec.key_width));
  return of_keys(value, inputs.value, spec.value_width);
}

}  // namespace narrowbit::hopper
