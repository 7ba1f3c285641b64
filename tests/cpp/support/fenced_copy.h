#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <gtest/gtest.h>

#include "narrowbit/tensor.h"

namespace narrowbit::test {

/// A copy of a small array on the GPU, with no memory mapped before it. It shows the accesses that
/// the TMA makes for what is out of bounds, which compute-sanitizer does not see.
class FencedCopy {
 public:
  explicit FencedCopy(const ConstView& array) {
    CUmemAllocationProp properties{.type = CU_MEM_ALLOCATION_TYPE_PINNED};
    properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    call<decltype(cuMemAddressReserve)>("cuMemAddressReserve", &fence_, 2 * kPage, 0, 0, 0);
    call<decltype(cuMemCreate)>("cuMemCreate", &memory_, kPage, &properties, 0);
    call<decltype(cuMemMap)>("cuMemMap", fence_ + kPage, kPage, 0, memory_, 0);
    call<decltype(cuMemSetAccess)>("cuMemSetAccess", fence_ + kPage, kPage, &access, 1);
    const size_t bytes = array.shape.size() * size_of(array.dtype);
    EXPECT_EQ(cudaMemcpy(data(), array.data, bytes, cudaMemcpyDefault), cudaSuccess);
  }

  FencedCopy(const FencedCopy&) = delete;
  FencedCopy& operator=(const FencedCopy&) = delete;

  ~FencedCopy() {
    call<decltype(cuMemUnmap)>("cuMemUnmap", fence_ + kPage, kPage);
    call<decltype(cuMemRelease)>("cuMemRelease", memory_);
    call<decltype(cuMemAddressFree)>("cuMemAddressFree", fence_, 2 * kPage);
  }

  // NOLINTNEXTLINE(performance-no-int-to-ptr): the driver's addresses are integers.
  [[nodiscard]] void* data() const { return reinterpret_cast<void*>(fence_ + kPage); }

 private:
  static constexpr size_t kPage = size_t{2} << 20;

  /// By name, so that the tests load on a machine without a driver.
  template <typename Function, typename... Arguments>
  static void call(const char* name, Arguments... arguments) {
    void* function = nullptr;
    ASSERT_EQ(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault),
              cudaSuccess);
    EXPECT_EQ(reinterpret_cast<Function*>(function)(arguments...), CUDA_SUCCESS) << name;
  }

  CUdeviceptr fence_ = 0;
  CUmemGenericAllocationHandle memory_ = 0;
};

}  // namespace narrowbit::test
