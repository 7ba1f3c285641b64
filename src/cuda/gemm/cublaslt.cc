#include "cuda/gemm/cublaslt.h"

#include <cuda_runtime_api.h>

#include <map>
#include <mutex>

#include "narrowbit/matmul.h"
#include "narrowbit/tensor.h"

namespace narrowbit::cuda {
namespace {

Status checked(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return {};
  return Status::internal("matmul: cuBLASLt failed with ", cublasLtGetStatusName(status), ": ",
                          cublasLtGetStatusString(status));
}

/// A handle belongs to a device and may serve several threads. It lives as long as the process.
Status current_handle(cublasLtHandle_t& handle) {
  static std::mutex mutex;
  static std::map<int, cublasLtHandle_t> handles;
  int device = 0;
  if (const cudaError_t error = cudaGetDevice(&device); error != cudaSuccess) {
    return Status::internal("matmul: no usable GPU: ", cudaGetErrorString(error));
  }
  const std::scoped_lock lock(mutex);
  if (!handles.contains(device)) {
    NARROWBIT_RETURN_IF_ERROR(checked(cublasLtCreate(&handle)));
    handles[device] = handle;
  }
  handle = handles[device];
  return {};
}

/// Builds cuBLASLt's descriptors on the stack, and keeps the first failure.
/// cuBLASLt is column-major, so it computes out^T = rhs * lhs^T, and its A is our rhs.
class Descriptors {
 public:
  explicit Descriptors(const LtMatmul& matmul) {
    describe_operation(matmul);
    describe(a, matmul.rhs, matmul.depth, matmul.batch);
    describe(b, matmul.lhs, matmul.depth, matmul.batch);
    const int64_t columns = matmul.rhs.rows;
    describe(d, {matmul.out, matmul.out_type, matmul.lhs.rows, columns, matmul.lhs.rows * columns},
             columns, matmul.batch);
    describe_preference(matmul);
  }

  cublasLtMatmulDescOpaque_t operation{};
  cublasLtMatrixLayoutOpaque_t a{};
  cublasLtMatrixLayoutOpaque_t b{};
  cublasLtMatrixLayoutOpaque_t d{};
  cublasLtMatmulPreferenceOpaque_t preference{};
  cublasStatus_t status = CUBLAS_STATUS_SUCCESS;

 private:
  void note(cublasStatus_t result) {
    if (status == CUBLAS_STATUS_SUCCESS) status = result;
  }

  template <typename Value>
  void set(cublasLtMatmulDescAttributes_t name, Value value) {
    const auto* bytes = static_cast<const void*>(&value);
    note(cublasLtMatmulDescSetAttribute(&operation, name, bytes, sizeof(Value)));
  }

  template <typename Value>
  void set(cublasLtMatmulPreferenceAttributes_t name, Value value) {
    note(cublasLtMatmulPreferenceSetAttribute(&preference, name, &value, sizeof(Value)));
  }

  template <typename Value>
  void set(cublasLtMatrixLayoutOpaque_t& layout, cublasLtMatrixLayoutAttribute_t name,
           Value value) {
    note(cublasLtMatrixLayoutSetAttribute(&layout, name, &value, sizeof(Value)));
  }

  void describe_operation(const LtMatmul& matmul) {
    note(cublasLtMatmulDescInit(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
    if (matmul.rhs.scales != nullptr) {
      set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, matmul.rhs.scales);
      set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, matmul.rhs.scale_mode);
      set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, matmul.lhs.scales);
      set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, matmul.lhs.scale_mode);
    }
    if (matmul.fast_accumulation) set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, int8_t{1});
    if (matmul.alpha != nullptr)
      set(CUBLASLT_MATMUL_DESC_POINTER_MODE, CUBLASLT_POINTER_MODE_DEVICE);
    if (matmul.bias != nullptr) {
      set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
      set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, matmul.bias);
      set(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, matmul.out_type);
    }
  }

  void describe(cublasLtMatrixLayoutOpaque_t& layout, const LtMatrices& matrices, int64_t columns,
                int64_t batch) {
    note(cublasLtMatrixLayoutInit(&layout, matrices.type, columns, matrices.rows, matrices.pitch));
    if (batch == 1) return;
    set(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(batch));
    set(layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, matrices.stride);
  }

  void describe_preference(const LtMatmul& matmul) {
    note(cublasLtMatmulPreferenceInit(&preference));
    set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, matmul.workspace_bytes);
    // The other schemes round partial sums to the result's type, or add them in any order.
    set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
    for (const auto name :
         {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
          CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
      set(name, uint32_t{kBufferAlignment});
    }
  }
};

/// cuBLASLt caches this search.
Status find_kernel(cublasLtHandle_t handle, const LtMatmul& matmul, Descriptors& lt,
                   cublasLtMatmulHeuristicResult_t& best) {
  NARROWBIT_RETURN_IF_ERROR(checked(lt.status));
  int found = 0;
  const cublasStatus_t search = cublasLtMatmulAlgoGetHeuristic(
      handle, &lt.operation, &lt.a, &lt.b, &lt.d, &lt.d, &lt.preference, 1, &best, &found);
  if (search == CUBLAS_STATUS_SUCCESS && found > 0) return {};
  return Status::internal("matmul: cuBLASLt ", cublasLtGetVersion(), " has no kernel for ",
                          matmul.batch, " x ", matmul.lhs.rows, " x ", matmul.rhs.rows, " x ",
                          matmul.depth, " (", cublasLtGetStatusName(search), ")");
}

/// A kernel whose whole workspace is a counter of tiles takes a memset first, and so 5 us more
/// than its twin with a fixed schedule. That is too much for an FP8 product of under about 0.3 ms.
bool loses_by_its_counter(const LtMatmul& matmul, const cublasLtMatmulHeuristicResult_t& kernel) {
  constexpr double kMostProducts = 2e11;
  return matmul.lhs.type != CUDA_R_16BF && kernel.workspaceSize == sizeof(int32_t) &&
         static_cast<double>(matmul.batch * matmul.lhs.rows * matmul.rhs.rows) *
                 static_cast<double>(matmul.depth) <
             kMostProducts;
}

}  // namespace

Status prepare_matmul() {
  cublasLtHandle_t handle = nullptr;
  return current_handle(handle);
}

Status run(const LtMatmul& matmul, cudaStream_t stream) {
  cublasLtHandle_t handle = nullptr;
  NARROWBIT_RETURN_IF_ERROR(current_handle(handle));
  Descriptors lt(matmul);
  cublasLtMatmulHeuristicResult_t best{};
  NARROWBIT_RETURN_IF_ERROR(find_kernel(handle, matmul, lt, best));
  if (loses_by_its_counter(matmul, best)) {
    LtMatmul bare = matmul;
    bare.workspace_bytes = 0;
    Descriptors of_bare(bare);
    cublasLtMatmulHeuristicResult_t other{};
    if (find_kernel(handle, bare, of_bare, other).ok()) best = other;
  }

  const float one = 1.0F;
  const float zero = 0.0F;
  const bool on_device = matmul.alpha != nullptr;
  return checked(cublasLtMatmul(
      handle, &lt.operation, on_device ? matmul.alpha : &one, matmul.rhs.data, &lt.a,
      matmul.lhs.data, &lt.b, on_device ? matmul.zero : &zero, matmul.out, &lt.d, matmul.out, &lt.d,
      &best.algo, matmul.workspace, matmul.workspace_bytes, stream));
}

}  // namespace narrowbit::cuda
