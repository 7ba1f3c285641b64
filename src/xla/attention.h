// Attention's custom calls, and what Python must know before it makes one, for every back end.
#pragma once

#include <cstdint>

#include "narrowbit/attention.h"
#include "xla/decode.h"

namespace narrowbit::ffi {

extern const Decoder<AttentionArgs> kAttention;
extern const Decoder<AttentionBackwardArgs> kAttentionBackward;

struct AttentionPlan {
  int64_t workspace_bytes = 0;
  char refusal[504] = {};  ///< Why the back end cannot serve the call; empty if it can.
};

template <auto kCheck, auto kWorkspaceBytes>
AttentionPlan plan_attention(const AttentionSpec& spec, Pass pass) {
  AttentionPlan plan;
  if (const Status status = kCheck(spec); status.ok()) {
    plan.workspace_bytes = kWorkspaceBytes(spec, pass);
  } else {
    status.message().copy(plan.refusal, sizeof(plan.refusal) - 1);
  }
  return plan;
}

}  // namespace narrowbit::ffi

/// Defines a back end's two handlers and its plan, with the `handle` and `binding` in scope.
/// The remaining arguments are the handlers' traits.
#define NARROWBIT_DEFINE_ATTENTION_SYMBOLS(back_end, ...)                                         \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(narrowbit_##back_end##_attention,                                 \
                                (handle<kAttention, back_end::attention>), binding(),             \
                                {__VA_ARGS__});                                                   \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(narrowbit_##back_end##_attention_backward,                        \
                                (handle<kAttentionBackward, back_end::attention_backward>),       \
                                binding(), {__VA_ARGS__});                                        \
  extern "C" void narrowbit_##back_end##_plan_attention(const AttentionSpec* spec, Pass pass,     \
                                                        AttentionPlan* plan) {                    \
    *plan = plan_attention<back_end::check_attention, back_end::attention_workspace_bytes>(*spec, \
                                                                                           pass); \
  }
