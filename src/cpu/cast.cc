// Rows and columns are the copy's throughout, so a tile is indexed [column][row].
#include "cpu/cast.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <type_traits>

#include "core/codes.h"
#include "core/dispatch.h"
#include "core/random.h"
#include "core/scales.h"
#include "cpu/dtypes.h"
#include "cpu/simd.h"
#include "cpu/transpose.h"

namespace narrowbit::cpu {
namespace {

static_assert(std::endian::native == std::endian::little, "Codes are packed as 32-bit words");

/// One value for each block of each row of a tile.
template <typename Value>
struct PerBlock {
  alignas(kCacheLine) Value at[Tile::kSize / kRunLength][Tile::kSize];
};

/// Blocks past the tile's last column count as zeros. In the formats whose block scale can be NaN,
/// a row that is not finite in a block has no finite amax there.
template <Scaling kScaling>
NARROWBIT_INLINE void find_block_amax(const Tile& tile, PerBlock<float>& amax) {
  constexpr int kLength = block_length(kScaling);
  const int rows = tile.columns;
  for (int block = 0; block < Tile::kSize / kLength; ++block) {
    float* const largest = amax.at[block];
    alignas(kCacheLine) float unfiltered[Tile::kSize];
    for_lanes_below(rows, [&](int row) { largest[row] = unfiltered[row] = 0.0F; });
    const int end = std::min((block + 1) * kLength, tile.rows);
    for (int column = block * kLength; column < end; column += kRunLength) {
      const auto* const run = tile.values + column;
      for_lanes_below(rows, [&](int row) {
        float of_finite = largest[row];
        float of_all = unfiltered[row];
        NARROWBIT_UNROLL
        for (int i = 0; i < kRunLength; ++i) {
          of_finite = fold_amax(of_finite, finite_magnitude(run[i][row]));
          of_all = fold_amax(of_all, run[i][row]);
        }
        largest[row] = of_finite;
        unfiltered[row] = of_all;
      });
    }
    if constexpr (traits_of(kScaling).block_rows > 1) {
      const int height = std::min(traits_of(kScaling).block_rows, rows);
      for (int first = 0; first < rows; first += height) {
        std::fill_n(largest + first, height, amax_of(largest + first, height));
      }
    }
    if constexpr (!is_block128(kScaling)) {
      for_lanes_below(rows, [&](int row) {
        largest[row] = is_finite(unfiltered[row]) ? largest[row] : unfiltered[row];
      });
    }
  }
}

/// For Scaling::kRow. The rows of the padding count as zeros.
NARROWBIT_INLINE void read_row_amax(const Cast& cast, const Region& region, PerBlock<float>& amax) {
  const int64_t rows = cast.out.shape.rows;
  std::fill_n(amax.at[0], Tile::kSize, 0.0F);
  std::copy_n(cast.amax + region.tensor * rows + region.row,
              std::min<int64_t>(Tile::kSize, rows - region.row), amax.at[0]);
}

template <Element kElement, Scaling kScaling>
auto block_scale(float amax, const NvTensorScale& tensor_scale) {
  if constexpr (is_nv(kScaling)) {
    return tensor_scale.block(amax);
  } else if constexpr (kScaling == Scaling::kMx) {
    return mx_scale<kElement>(amax);
  } else if constexpr (kScaling == Scaling::kRow) {
    return narrowbit::per_tensor_scale(amax, kElement, 0);
  } else {
    return block128_scale(amax, kElement);
  }
}

/// Stores the tile's block scales, and gives the multipliers that go with them.
template <Element kElement, Scaling kScaling>
void scale_blocks(const Cast& cast, const Region& region, const Tile& tile,
                  PerBlock<float>& multipliers) {
  using Stored = std::conditional_t<is_block128(kScaling), float, uint8_t>;
  constexpr int kBlocks = Tile::kSize / block_length(kScaling);
  PerBlock<float> amax;
  if constexpr (kScaling == Scaling::kRow) {
    read_row_amax(cast, region, amax);
  } else {
    find_block_amax<kScaling>(tile, amax);
  }

  const NvTensorScale tensor_scale =
      is_nv(kScaling) ? nv_tensor_scale(cast.amax[region.tensor]) : NvTensorScale{};
  // Bytes would make the compiler take a quarter of the floats at a time.
  PerBlock<std::common_type_t<Stored, uint32_t>> stored;
  for (int block = 0; block < kBlocks; ++block) {
    for_lanes_below(tile.columns, [&](int row) {
      const auto scale = block_scale<kElement, kScaling>(amax.at[block][row], tensor_scale);
      multipliers.at[block][row] = scale.multiplier;
      stored.at[block][row] = scale.stored;
    });
  }

  const ScaledLayout layout = cast.out.layout();
  Stored* const out = static_cast<Stored*>(cast.out.scales) + region.matrix * layout.scale_count() +
                      layout.scale_index<kScaling>(region.row, region.column);
  if constexpr (kScaling == Scaling::kBlock128x128) {
    out[0] = stored.at[0][0];
    if (region.column + Tile::kSize == layout.columns) {
      std::fill_n(out + 1, layout.tile_scale_pitch() - layout.columns / Tile::kSize,
                  block128_scale(0.0F, kElement).stored);
    }
  } else {
    for (int row = 0; row < region.rows; ++row) {
      for (int block = 0; block < kBlocks; ++block) {
        out[row * kBlocks + block] = static_cast<Stored>(stored.at[block][row]);
      }
    }
  }
}

template <Element kElement, bool kStochastic>
uint32_t encode_scaled(float value, float multiplier, uint32_t noise) {
  const float scaled =
      kElement == Element::kE2M1 ? multiply(value, multiplier) : scale_for_fp8(value, multiplier);
  return kStochastic ? encode_stochastic<kElement>(scaled, noise) : encode<kElement>(scaled);
}

/// Each lane packs the codes of its row into words, which leaves few words to transpose.
template <Element kElement, bool kStochastic>
void write_codes(const Cast& cast, const Region& region, const Tile& tile,
                 const PerBlock<float>& multipliers) {
  constexpr int kBits = ElementTraits<kElement>::kBits;
  constexpr int kCodesPerWord = 32 / kBits;
  const int length = block_length(cast.out.format.scaling);
  RoundingNoise noise{};
  const Origins origins{cast.origins, cast.out.shape};
  alignas(kCacheLine) uint32_t noise_rows[Tile::kSize];
  if constexpr (kStochastic) {
    // Not by region.tensor: groups count as tensors, but share their matrix's seed.
    const uint32_t* const seed = cast.seed + 2 * (region.matrix / cast.out.shape.batch);
    noise = {
        {seed[0], seed[1]}, cast.stream, origins.batch_index(region.matrix % cast.out.shape.batch)};
    for (int row = 0; row < Tile::kSize; ++row) noise_rows[row] = origins.row(region.row + row);
  }
  const auto first_column = static_cast<uint32_t>(region.column);

  alignas(kCacheLine) uint32_t words[Tile::kSize / kCodesPerWord][Tile::kPitch];
  for (int column = 0; column < tile.rows; column += kRunLength) {
    alignas(kCacheLine) uint32_t random[4][Tile::kSize];
    if constexpr (kStochastic) {
      const uint32_t noise_column = origins.column(first_column + column);
      for_lanes_below(tile.columns, [&](int row) {
        const RandomWords drawn = noise.run(noise_rows[row], noise_column);
        NARROWBIT_UNROLL
        for (int i = 0; i < 4; ++i) random[i][row] = drawn.word[i];
      });
    }
    const float* const multiplier = multipliers.at[column / length];
    for (int first = 0; first < kRunLength; first += kCodesPerWord) {
      const auto* const values = tile.values + column + first;
      const auto* const bytes = random + first / 4;
      uint32_t* const packed = words[(column + first) / kCodesPerWord];
      for_lanes_below(tile.columns, [&](int row) {
        uint32_t word = 0;
        NARROWBIT_UNROLL
        for (int i = 0; i < kCodesPerWord; ++i) {
          const uint32_t byte = kStochastic ? bytes[i / 4][row] >> (i % 4 * 8) & 0xFF : 0;
          word |= encode_scaled<kElement, kStochastic>(values[i][row], multiplier[row], byte)
                  << (i * kBits);
        }
        packed[row] = word;
      });
    }
  }

  const ScaledLayout layout = cast.out.layout();
  transpose_words(words, sizeof(words[0]), cast.out.codes + region.code_offset(layout),
                  layout.row_bytes(), tile.rows / kCodesPerWord, region.rows);
}

template <Element kElement>
void encode_tile(const Cast& cast, const Region& region, const Tile& tile,
                 const PerBlock<float>& multipliers) {
  if (cast.seed != nullptr) {
    vectorised([&] { write_codes<kElement, true>(cast, region, tile, multipliers); });
  } else {
    vectorised([&] { write_codes<kElement, false>(cast, region, tile, multipliers); });
  }
}

Scale<float> per_tensor_scale(const Cast& cast, int64_t tensor) {
  return narrowbit::per_tensor_scale(cast.amax[tensor], cast.out.format.element, cast.margin);
}

template <Element kElement, Scaling kScaling>
void scale_and_encode(const Cast& cast, const Region& region, const Tile& tile) {
  PerBlock<float> multipliers;
  if constexpr (kScaling == Scaling::kTensor) {
    static_assert(block_length(kScaling) == Tile::kSize, "A row of the tile counts as one block");
    std::fill_n(multipliers.at[0], tile.columns, per_tensor_scale(cast, region.tensor).multiplier);
  } else {
    vectorised([&] { scale_blocks<kElement, kScaling>(cast, region, tile, multipliers); });
  }
  encode_tile<kElement>(cast, region, tile, multipliers);
}

}  // namespace

void write_tensor_scales(const Cast& cast, int64_t tensors) {
  const Scaling scaling = cast.out.format.scaling;
  if (!has_tensor_scale(scaling)) return;
  for (int64_t tensor = 0; tensor < tensors; ++tensor) {
    cast.out.tensor_scales[tensor] = is_nv(scaling) ? nv_tensor_scale(cast.amax[tensor]).stored
                                                    : per_tensor_scale(cast, tensor).stored;
  }
}

void cast_tile(const Cast& cast, const Region& region, Tile& tile) {
  const ScaledLayout layout = cast.out.layout();
  Region padded = region;
  padded.rows = static_cast<int>(std::min<int64_t>(Tile::kSize, layout.rows - region.row));
  padded.columns = static_cast<int>(std::min<int64_t>(Tile::kSize, layout.columns - region.column));
  if (cast.out.hadamard) tile.apply_hadamard();
  tile.pad_rows(padded.columns);
  dispatch(cast.out.format, [&]<Element kElement, Scaling kScaling>() {
    scale_and_encode<kElement, kScaling>(cast, padded, tile);
  });
}

}  // namespace narrowbit::cpu
