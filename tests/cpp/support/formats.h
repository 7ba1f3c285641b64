// Names for the formats and dtypes, and lists to loop over.
#pragma once

#include <array>
#include <ostream>

#include "narrowbit/format.h"

namespace narrowbit {

inline std::ostream& operator<<(std::ostream& out, DType dtype) {
  return out << std::array{"bfloat16", "float16", "float32"}.at(static_cast<int>(dtype));
}

inline std::ostream& operator<<(std::ostream& out, Format format) {
  constexpr std::array kElements{"E4M3", "E5M2", "E2M1"};
  constexpr std::array kScalings{"tensor", "1x128", "128x128", "MX", "NV", "NV 2D", "row"};
  return out << kElements.at(static_cast<int>(format.element)) << ' '
             << kScalings.at(static_cast<int>(format.scaling));
}

namespace test {

inline constexpr Format kFp8{Element::kE4M3, Scaling::kTensor};
inline constexpr Format kFp8Wide{Element::kE5M2, Scaling::kTensor};
inline constexpr Format kRowBlocks{Element::kE4M3, Scaling::kBlock1x128};
inline constexpr Format kRowBlocksWide{Element::kE5M2, Scaling::kBlock1x128};
inline constexpr Format kTileBlocks{Element::kE4M3, Scaling::kBlock128x128};
inline constexpr Format kTileBlocksWide{Element::kE5M2, Scaling::kBlock128x128};
inline constexpr Format kMxfp8{Element::kE4M3, Scaling::kMx};
inline constexpr Format kMxfp8Wide{Element::kE5M2, Scaling::kMx};
inline constexpr Format kNvfp4{Element::kE2M1, Scaling::kNv};
inline constexpr Format kNvfp4Tiles{Element::kE2M1, Scaling::kNv2d};
inline constexpr Format kRows{Element::kE4M3, Scaling::kRow};
inline constexpr Format kMxfp4{Element::kE2M1, Scaling::kMx};

inline constexpr auto kFormats = std::to_array(kAllFormats);

inline constexpr std::array kDTypes{DType::kBfloat16, DType::kFloat16, DType::kFloat32};

}  // namespace test
}  // namespace narrowbit
