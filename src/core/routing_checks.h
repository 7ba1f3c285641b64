// Argument checks of include/narrowbit/routing.h.
#pragma once

#include "narrowbit/routing.h"

namespace narrowbit {

Status check(const TopKArgs& args);
Status check(const PlaceArgs& args);

}  // namespace narrowbit
