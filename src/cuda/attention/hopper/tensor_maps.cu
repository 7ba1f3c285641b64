#include "cuda/attention/hopper/setup.cuh"
#include "cuda/hopper/tensor_map.h"

namespace narrowbit::hopper {
namespace {

/// `shape` is [batch, length, heads, width].
Status encode_heads(CUtensorMap& map, const void* data, const Shape& shape, int rows,
                    int pack_shift) {
  const int64_t head_bytes = 2 * shape.columns;
  // Wider requests in the L2 cache would fetch parts of the neighbouring heads.
  return encode_tensor_map(kOp, map, data, 2, shape.columns,
                           {{shape.rows, head_bytes, 1 << pack_shift},
                            {shape.batch, head_bytes * shape.rows, rows >> pack_shift},
                            {shape.tensors, head_bytes * shape.rows * shape.batch, 1}},
                           CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
}

}  // namespace

Status TensorMaps::encode(const AttentionInputs& inputs, const void* out_grad_data, int pack_shift,
                          int query_rows, int key_rows) {
  const AttentionSpec& spec = inputs.spec;
  const auto of_queries = [&](CUtensorMap& map, const void* data, int64_t width) {
    return encode_heads(map, data, {spec.batch, spec.queries, spec.query_heads, width}, query_rows,
                        pack_shift);
  };
  NARROWBIT_RETURN_IF_ERROR(of_queries(query, inputs.query, spec.key_width));
  NARROWBIT_RETURN_IF_ERROR(of_queries(out_grad, out_grad_data, spec.value_width));
  return encode_keys(inputs, key_rows);
}

Status TensorMaps::encode_keys(const AttentionInputs& inputs, int rows) {
  const AttentionSpec& spec = inputs.spec;
  const auto of_keys = [&](CUtensorMap& map, const void* data, int64_t width) {
    return encode_heads(map, data, {spec.batch, spec.keys, spec.key_heads, width}, rows, 0);
  };
  NARROWBIT_RETURN_IF_ERROR(of_keys(key, inputs.key, spec.key_width));
  return of_keys(value, inputs.value, spec.value_width);
}

}  // namespace narrowbit::hopper
