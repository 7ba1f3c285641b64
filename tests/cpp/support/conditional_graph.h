#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <memory>

#include "narrowbit/status.h"

namespace narrowbit::test {

/// Runs ops as XLA runs a branch of `lax.cond`: captured, as a child graph in a conditional node.
class ConditionalGraph {
 public:
  /// Captures what `enqueue` puts on its stream, and launches it on the default stream.
  Status launch(const std::function<Status(cudaStream_t)>& enqueue);

 private:
  void instantiate(cudaGraph_t op);

  std::shared_ptr<CUgraph_st> graph_;
  std::shared_ptr<CUgraphExec_st> executable_;
  cudaGraphNode_t child_ = nullptr;
};

}  // namespace narrowbit::test
