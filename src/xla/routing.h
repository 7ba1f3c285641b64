// From XLA custom calls to the arguments of include/narrowbit/routing.h.
#pragma once

#include "narrowbit/routing.h"
#include "xla/decode.h"

namespace narrowbit::ffi {

extern const Decoder<TopKArgs> kTopK;
extern const Decoder<PlaceArgs> kPlace;

}  // namespace narrowbit::ffi
