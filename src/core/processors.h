#pragma once

namespace narrowbit::hopper {

/// The multiprocessors of an H100 SXM or an H200. Plans that decide an order of summation count on
/// these, so that their results do not depend on the GPU at hand.
inline constexpr int kPlannedProcessors = 132;

}  // namespace narrowbit::hopper
