// One quantized copy, a tile at a time.
#pragma once

#include <cstdint>

#include "cpu/parallel.h"
#include "cpu/tile.h"
#include "narrowbit/quantize.h"

namespace narrowbit::cpu {

/// Does nothing for a format without them.
void write_tensor_scales(const Cast& cast, int64_t tensors);

/// Writes the codes and block scales of a region of the copy, and the padding next to it.
/// Column i of `tile` holds row i of the region; the tile is used up.
void cast_tile(const Cast& cast, const Region& region, Tile& tile);

}  // namespace narrowbit::cpu
