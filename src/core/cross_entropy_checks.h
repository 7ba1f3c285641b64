// Argument checks of the cross-entropy, shared by the back ends.
#pragma once

#include "narrowbit/cross_entropy.h"
#include "narrowbit/status.h"

namespace narrowbit {

/// `name` says whose rows they are.
Status check(const char* name, const CrossEntropy& rows);
Status check(const CrossEntropyArgs& args);

}  // namespace narrowbit
