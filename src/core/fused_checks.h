// Argument checks of the norms and the fused casts, shared by the back ends.
#pragma once

#include "narrowbit/fused.h"
#include "narrowbit/norm.h"
#include "narrowbit/status.h"

namespace narrowbit {

/// The results of `args` that `quantize` has too. The input has no data.
QuantizeArgs casts_of(const FusedArgs& args);

/// For a call with `norm_epsilon`: the call of `norm` that finds its statistics.
NormArgs statistics_pass(const FusedArgs& args);

/// That of `scale_sums`, with a tensor's bands as one matrix.
Shape band_sums_shape(const NormGradArgs& args);

Status check(const NormArgs& args);
Status check(const NormGradArgs& args);
Status check(const FusedArgs& args);

}  // namespace narrowbit
