// How the matmul for few rows divides its work and its workspace, in one copy for host and device.
//
// A *slab* is some rows of lhs that meet one matrix of weights, and a *tile* is a slab's product
// with some rows of that matrix. A tile is summed in *steps*, each over 128 bytes of those rows:
// one *panel* of 128 codes in FP8, and two in FP4.
#pragma once

#include <array>
#include <cstdint>

#include "core/processors.h"
#include "narrowbit/few_rows.h"

namespace narrowbit::hopper::few_rows {

inline constexpr const char* kOp = "few_rows_matmul";

inline constexpr int kPanelDepth = 128;
inline constexpr int kStepBytes = 128;
inline constexpr int kMaxTileColumns = 256;
inline constexpr int kNarrowColumns = kMaxTileColumns / 2;
inline constexpr int kWarpColumns = 16;

/// The most that a thread block sums at once: the more rows, the fewer columns fit its registers.
/// Where only narrow ones fit, two blocks divide a wide tile, and share their loads of its slab.
struct Variant {
  int rows;
  int columns;
};
inline constexpr auto kVariants = std::to_array<Variant>({{8, 256},
                                                          {16, 256},
                                                          {32, 256},
                                                          {64, 256},
                                                          {80, 256},
                                                          {96, 256},
                                                          {128, 256},
                                                          {144, 192},
                                                          {160, 192},
                                                          {176, 192},
                                                          {192, 192},
                                                          {208, 192},
                                                          {224, 192},
                                                          {256, kNarrowColumns}});

struct alignas(16) Slab {
  int64_t first_row;  ///< Counted through all matrices of the result.
  int32_t rows;
  int32_t matrix;  ///< Of the weights.
  float factor;    ///< That of its first row.
};

/// The steps of the first tiles, in one line, and cut into equal shares: one for each thread block,
/// or for each pair that divides its tiles' columns. The other tiles are dealt out whole, in
/// *rounds*. Those of a slab then run together, and find it in the L2 cache.
struct Shares {
  uint32_t steps;
  uint32_t count;
  uint32_t rounds = 0;

  [[nodiscard]] NARROWBIT_INLINE uint32_t start(uint32_t share) const {
    return share * steps / count;
  }
  [[nodiscard]] NARROWBIT_INLINE uint32_t owner(uint32_t step) const {
    return ((step + 1) * count - 1) / steps;
  }

  /// Where a share leaves its sums of a tile that starts in the share `first`. Of the tiles that
  /// it does not sum alone, it starts at most one and continues at most one.
  NARROWBIT_INLINE static uint32_t slot(uint32_t share, uint32_t first) {
    return 2 * share + (share == first ? 1 : 0);
  }
};

/// Keeps the products in `Shares` within 32 bits.
inline constexpr int64_t kMaxSteps = int64_t{1} << 24;

/// One for each warp that sums.
inline constexpr int kArrivalCounters = kPlannedProcessors * kMaxTileColumns / kWarpColumns;

struct Tiling {
  int32_t variant = 0;  ///< An index into `kVariants`.
  int32_t slab_rows = 0;
  int32_t block_columns = 0;
  int32_t blocks_per_tile = 1;
  int32_t tiles_per_slab = 0;
  int32_t panels = 0;
  int32_t steps_per_tile = 0;
  int32_t fewest_steps = 2;  ///< Of a share.

  [[nodiscard]] NARROWBIT_INLINE Shares shares(uint32_t slabs, uint32_t most) const {
    const uint32_t tiles = slabs * tiles_per_slab;
    const uint32_t steps = tiles * steps_per_tile;
    const uint32_t wanted = steps / fewest_steps;
    if (wanted == 0) return {steps, 1};
    const uint32_t count = wanted < most ? wanted : most;
    if (tiles >= 2 * count) {
      const uint32_t rounds = tiles / count - 1;
      return {(tiles - rounds * count) * steps_per_tile, count, rounds};
    }
    // A few idle multiprocessors cost less than shares that each take a part of two tiles.
    const uint32_t even = count / tiles * tiles;
    return {steps, 6 * even >= 5 * count ? even : count};
  }
};

/// A thread decodes 32 neighbouring weights of a panel, two at a time. Of a run of eight, this is
/// the element in `half` of `pair`: for FP4, those that lie 16 bits apart.
NARROWBIT_INLINE constexpr int element_of_pair(bool is_fp4, int pair, int half) {
  return is_fp4 ? pair + 4 * half : 2 * pair + half;
}

/// The bits of `mask` from `first`, and the others from `rest`. The compiler would undo the
/// formula's saving by merging it with later masks.
NARROWBIT_INLINE uint32_t select_bits(uint32_t mask, uint32_t first, uint32_t rest) {
#ifdef __CUDA_ARCH__
  asm("lop3.b32 %0, %1, %2, %0, 0xCA;" : "+r"(rest) : "r"(mask), "r"(first));
  return rest;
#else
  return (first & mask) | (rest & ~mask);
#endif
}

NARROWBIT_INLINE uint32_t rotate_left(uint32_t word, int bits) {
  return word << bits | word >> (32 - bits);
}

/// That pair of a word of E2M1 codes, as two bfloat16 values that are 2^126 times too small. A
/// code's magnitude must lie six bits further from its sign, and all pairs share that move.
NARROWBIT_INLINE uint32_t tiny_fp4_pair(uint32_t word, int pair) {
  const uint32_t magnitudes = rotate_left(word, 26);
  const uint32_t spread = pair < 2 ? rotate_left(select_bits(0x00880088U, word, magnitudes), 8)
                                   : select_bits(0x88008800U, word, magnitudes);
  return spread << (pair % 2 == 0 ? 4 : 0) & 0x81C081C0U;
}

/// The word of a slab's panel that must hold the values which meet `pair` of a row's `run` of eight
/// weights. The tensor cores take word t of each 16-byte chunk from thread t of a row's four, and
/// read the chunks from two swizzled halves.
NARROWBIT_INLINE constexpr int word_of_pair(int slab_rows, int row, int run, int pair) {
  const int chunk = run % 4 * 4 + pair;
  return (chunk / 8 * slab_rows + row) * 32 + (chunk % 8 ^ row % 8) * 4 + run / 4;
}

/// For arguments whose sizes are within the limits.
struct Layout {
  explicit Layout(const FewRowsArgs& args);

  Tiling tiling{};
  int64_t most_slabs = 0;  ///< Whatever the groups' sizes.

  // The parts of the workspace, as byte offsets.
  int64_t slab_count = 0;
  int64_t arrivals = 0;
  int64_t slabs = 0;
  int64_t factors = 0;
  int64_t amaxes = 0;
  int64_t values = 0;
  int64_t partial_sums = 0;
  int64_t end = 0;
};

Status check(const FewRowsArgs& args);

}  // namespace narrowbit::hopper::few_rows
