#pragma once

#include <cstdint>

#include "narrowbit/tensor.h"

namespace narrowbit::cuda {

/// Hands out consecutive parts of a workspace. Over a null one it only measures, so that one
/// function both sizes and divides a workspace.
class Workspace {
 public:
  Workspace() = default;
  explicit Workspace(void* data) : data_(static_cast<char*>(data)) {}

  template <typename Value>
  Value* take(int64_t count) {
    constexpr int64_t kAlignment = 256;
    const int64_t offset = bytes_;
    bytes_ += round_up(count * int64_t{sizeof(Value)}, kAlignment);
    return data_ == nullptr ? nullptr : reinterpret_cast<Value*>(data_ + offset);
  }

  [[nodiscard]] int64_t bytes() const { return bytes_; }

 private:
  char* data_ = nullptr;
  int64_t bytes_ = 0;
};

}  // namespace narrowbit::cuda
