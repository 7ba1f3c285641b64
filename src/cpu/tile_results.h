// What `amax` and `quantize` make of a tile, wherever its values come from.
#pragma once

#include <vector>

#include "cpu/parallel.h"
#include "cpu/tile.h"
#include "narrowbit/amax.h"
#include "narrowbit/quantize.h"

namespace narrowbit::cpu {

/// Readies the results for the first tile.
void prepare_results(const AmaxArgs& args);
void prepare_results(const QuantizeArgs& args);

/// Both use the tile up.
void merge_tile(const AmaxArgs& args, const Region& region, Tile& tile);
void quantize_tile(const QuantizeArgs& args, const Region& region, Tile& tile);

/// Stores the tensor scales that the guessed copies end with. If any tensor must be cast again,
/// returns all tensors' amaxes, for `recast_tile`.
std::vector<float> check_guesses(const QuantizeArgs& args);
void recast_tile(const QuantizeArgs& args, const float* amaxes, const Region& region, Tile& tile);

}  // namespace narrowbit::cpu
