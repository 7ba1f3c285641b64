// Counter-based random bits: the same on every back end, whatever the tiling.
#pragma once

#include <cstdint>

#include "core/hadamard.h"
#include "core/scalar.h"

namespace narrowbit {

struct RandomWords {
  uint32_t word[4];
};

/// Philox4x32 (Salmon et al., 2011). Seven rounds are the fewest that pass BigCrush.
template <int kRounds = 7>
NARROWBIT_INLINE RandomWords philox(RandomWords counter, uint32_t key0, uint32_t key1) {
  NARROWBIT_UNROLL
  for (int round = 0; round < kRounds; ++round) {
    const uint64_t first = uint64_t{0xD2511F53} * counter.word[0];
    const uint64_t second = uint64_t{0xCD9E8D57} * counter.word[2];
    counter = {
        static_cast<uint32_t>(second >> 32) ^ counter.word[1] ^ key0, static_cast<uint32_t>(second),
        static_cast<uint32_t>(first >> 32) ^ counter.word[3] ^ key1, static_cast<uint32_t>(first)};
    key0 += 0x9E3779B9;
    key1 += 0xBB67AE85;
  }
  return counter;
}

/// The random bytes for the stochastic rounding of one matrix.
struct RoundingNoise {
  uint32_t seed[2];
  uint32_t stream;
  uint32_t batch_index;

  /// The bytes of the run at (row, column) of the quantized copy: element i takes byte i % 4,
  /// from the lowest, of word i / 4.
  [[nodiscard]] NARROWBIT_INLINE RandomWords run(uint32_t row, uint32_t column) const {
    return philox({{column / kRunLength, row, batch_index, stream}}, seed[0], seed[1]);
  }
};

}  // namespace narrowbit
