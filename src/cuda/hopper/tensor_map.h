// Descriptions of global arrays for the TMA.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <initializer_list>

#include "narrowbit/status.h"

namespace narrowbit::hopper {

struct MapDimension {
  int64_t extent;
  int64_t stride_bytes;
  int box;  ///< How many of its entries one copy moves.
};

/// The contiguous dimension has `columns` elements of 1 or 2 bytes, or floats, and a copy moves one
/// swizzled panel of it. `outer` goes outward from there. An empty array gets no map, nor any copy.
Status encode_tensor_map(const char* op, CUtensorMap& map, const void* data, int element_bytes,
                         int64_t columns, std::initializer_list<MapDimension> outer,
                         CUtensorMapL2promotion promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_256B);

/// Likewise for floats, which arrive rounded as by `ptx::nearest_tf32`.
Status encode_tf32_map(const char* op, CUtensorMap& map, const void* data, int64_t columns,
                       std::initializer_list<MapDimension> outer);

}  // namespace narrowbit::hopper
