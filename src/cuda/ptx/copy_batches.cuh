// Waiting for some of a thread's asynchronous copies while later ones stay in flight.
#pragma once

namespace narrowbit::cuda::ptx {

/// Makes one batch of the copies that were started since the last call, even of none.
__device__ __forceinline__ void close_copy_batch() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

/// Waits for all of this thread's batches but the latest `kInFlight`.
template <int kInFlight>
__device__ __forceinline__ void wait_for_copy_batches() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kInFlight) : "memory");
}

}  // namespace narrowbit::cuda::ptx
