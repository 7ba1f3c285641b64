// The rule by which a cast checks a guessed amax. docs/formats.md states it in prose.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "core/scales.h"
#include "narrowbit/quantize.h"

namespace narrowbit {

/// The amaxes of the parts of a patch's two rows.
using PatchParts = float[2][4];

/// The gaps, in steps of bfloat16, that count for `Peak::fineness`. Under any scale, FP8 codes lie
/// at least 8.5 steps apart, and rounding them to bfloat16 changes a gap by at most one.
inline constexpr uint32_t kLeastFineGap = 2;
inline constexpr uint32_t kMostFineGap = 7;

/// Turns the bits of a fine gap's lower end into those of `Peak::fineness`, and back.
NARROWBIT_INLINE uint32_t mirrored(uint32_t bits) { return bits_of(kFloatMax) - bits; }

/// Raises the plateau and the fineness of `peak` by a patch whose parts are finite.
NARROWBIT_INLINE void raise_by_patch(Peak& peak, const PatchParts& parts, bool is_grouped) {
  // Magnitudes order like their bits, and a CPU would call a library for `fminf`.
  const auto lower = [](uint32_t a, uint32_t b) { return a < b ? a : b; };
  const auto higher = [](uint32_t a, uint32_t b) { return a < b ? b : a; };
  uint32_t levels[2] = {kExponentMask, kExponentMask};
  uint32_t fineness = bits_of(peak.fineness);
  for (size_t half = 0; half < 4; ++half) {
    const uint32_t even = bits_of(parts[half / 2][half % 2 * 2]);
    const uint32_t odd = bits_of(parts[half / 2][half % 2 * 2 + 1]);
    const uint32_t low = lower(even, odd);
    levels[half / 2] = lower(levels[half / 2], low);
    const uint32_t gap = higher(even, odd) - low;
    const bool is_fine = gap - (kLeastFineGap << 16) <= (kMostFineGap - kLeastFineGap) << 16;
    fineness = higher(fineness, is_fine ? mirrored(low) : 0);
  }
  const uint32_t level = is_grouped ? higher(levels[0], levels[1]) : lower(levels[0], levels[1]);
  peak.plateau = float_of(higher(bits_of(peak.plateau), level));
  peak.fineness = float_of(fineness);
}

/// Likewise by any patch. A part that is not finite counts as 0.
NARROWBIT_INLINE void raise_by_any_patch(Peak& peak, PatchParts& parts, bool is_grouped) {
  for (auto& row : parts) {
    for (float& part : row) part = finite_magnitude(part);
  }
  raise_by_patch(peak, parts, is_grouped);
}

/// How many times its plateau an amax may be before a few values outweigh all others: the power of
/// two below sqrt(size) / 16, and at least 4.
NARROWBIT_INLINE float tallest_spike(int64_t size) {
  float height = 4.0F;
  for (size >>= 14; size > 0; size >>= 2) height *= 2.0F;
  return height;
}

/// What the largest code stands for.
NARROWBIT_INLINE float range_of(float guess, const Cast& cast) {
  return multiply(guess, float_of(static_cast<uint32_t>(127 + cast.margin) << 23));
}

/// Whether the scale of `guess` is about as good as that of the tensor's own amax. There is no
/// division and no subnormal in this, so XLA's float32 decides alike.
NARROWBIT_INLINE bool guess_holds(float guess, const Cast& cast, const Peak& peak) {
  const bool is_e4m3 = cast.out.format.element == Element::kE4M3;
  const float range = range_of(guess, cast);
  const auto amax_is_within = [&](float unit, float least, float most) {
    return peak.amax >= multiply(unit, least) && peak.amax <= multiply(unit, most);
  };
  // Below this a multiplier might overflow.
  constexpr float kLeastGuess = 0x1p-100F;
  const bool is_sound = guess >= kLeastGuess && range >= kLeastGuess && is_finite(range);
  if (!is_sound) return false;
  if (peak.amax == range) return true;

  // In so few patches, a low plateau says nothing.
  const bool is_tiny = cast.whole_size < 256;
  // Where a few values outweigh the rest, any other scale may round just those worse.
  if (!is_tiny && peak.amax > multiply(peak.plateau, tallest_spike(cast.whole_size))) return false;
  // Small integers, and values that were FP8 before, may be exact under their own scale alone.
  // Values within a narrow span share a few codes, so their errors add up as the scale has it.
  // All others have a fine gap below half their amax: normal ones once in 250 elements.
  constexpr uint32_t kBinade = 1U << 23;
  const bool is_spread = mirrored(bits_of(peak.fineness)) + kBinade <= bits_of(peak.amax);
  if (cast.whole_size >= 2048 && !is_spread) return false;
  if (amax_is_within(range, 127.0F / 128, 129.0F / 128)) return true;

  // Three of E4M3's 18 binades may go unused, or eight of E5M2's 32. Up to half a step above the
  // largest code, clipping is no more than rounding.
  const bool fits = is_e4m3 ? amax_is_within(range, 0x1p-3F, 464.0F / 448)
                            : amax_is_within(range, 0x1p-8F, 61440.0F / 57344);
  // Only a tensor's own scale stores its amax exactly. That counts where most values lie there.
  const bool is_flat = peak.amax < multiply(peak.plateau, 17.0F / 16);
  // The bulk of the values must stay above the subnormal codes, whose error grows with the range.
  const bool sinks = range > multiply(peak.plateau, is_e4m3 ? 0x1p13F : 0x1p26F);
  return fits && !is_flat && (is_tiny || !sinks);
}

/// What the check makes of one tensor of a copy that has `is_guess`.
struct Verdict {
  float stored_scale;
  float checked_amax;
  bool recasts;

  NARROWBIT_INLINE Verdict(const Cast& cast, const Peak* peaks, int64_t tensor) {
    const Element element = cast.out.format.element;
    const float guess = cast.amax[tensor];
    const float amax = peaks[tensor].amax;
    const bool holds = guess_holds(guess, cast, peaks[tensor]);
    stored_scale = per_tensor_scale(holds ? guess : amax, element, holds ? cast.margin : 0).stored;
    checked_amax = holds ? range_of(guess, cast) : amax;
    recasts = !holds && amax != 0.0F;  // Zeros have the same codes at any scale.
  }

  NARROWBIT_INLINE void store(const Cast& cast, int64_t tensor) const {
    cast.out.tensor_scales[tensor] = stored_scale;
    if (cast.checked_amax != nullptr) cast.checked_amax[tensor] = checked_amax;
  }
};

inline bool is_guess(const std::optional<Cast>& cast) { return cast && cast->is_guess; }

inline bool has_guess(const QuantizeArgs& args) {
  return is_guess(args.rowwise) || is_guess(args.columnwise);
}

/// What guesses are checked against.
inline const Peak* true_peaks(const QuantizeArgs& args) {
  return args.measured_peaks != nullptr ? args.measured_peaks : args.peaks;
}

}  // namespace narrowbit
