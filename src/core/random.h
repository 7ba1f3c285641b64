// Counter-based random bits: the same on every back end, whatever the tiling.
#pragma once

#include <cstdint>

#include "core/hadamard.h"
#include "core/scalar.h"
#include "narrowbit/tensor.h"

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

/// Turns a shard's indices into those of its whole array, by the table of `Cast::origins`.
struct Origins {
  const uint32_t* table;
  Shape shape;

  [[nodiscard]] NARROWBIT_INLINE int64_t size() const {
    return shape.batch + runs(shape.rows) + runs(shape.columns);
  }
  [[nodiscard]] NARROWBIT_INLINE uint32_t batch_index(uint32_t own) const {
    return table == nullptr ? own : table[own];
  }
  [[nodiscard]] NARROWBIT_INLINE uint32_t row(uint32_t own) const {
    return look_up(shape.batch, shape.rows, own);
  }
  [[nodiscard]] NARROWBIT_INLINE uint32_t column(uint32_t own) const {
    return look_up(shape.batch + runs(shape.rows), shape.columns, own);
  }

 private:
  NARROWBIT_INLINE static int64_t runs(int64_t extent) { return ceil_div(extent, kRunLength); }

  /// Padding needs no entry, since zeros stay zeros under any noise.
  [[nodiscard]] NARROWBIT_INLINE uint32_t look_up(int64_t first, int64_t extent,
                                                  uint32_t own) const {
    if (table == nullptr || own >= extent) return own;
    return table[first + own / kRunLength] + own % kRunLength;
  }
};

}  // namespace narrowbit
