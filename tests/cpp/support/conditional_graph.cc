#include "support/conditional_graph.h"

#include "support/cuda_backend.h"

namespace narrowbit::test {

Status ConditionalGraph::launch(const std::function<Status(cudaStream_t)>& enqueue) {
  cudaStream_t stream = nullptr;
  require(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  const std::shared_ptr<CUstream_st> stream_owner(stream, cudaStreamDestroy);
  require(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
  const Status status = enqueue(stream);
  cudaGraph_t op = nullptr;
  require(cudaStreamEndCapture(stream, &op));
  const std::shared_ptr<CUgraph_st> op_owner(op, cudaGraphDestroy);
  NARROWBIT_RETURN_IF_ERROR(status);

  // XLA too gives an instantiated graph new buffers by an update, which needs the same topology.
  if (!executable_ ||
      cudaGraphExecChildGraphNodeSetParams(executable_.get(), child_, op) != cudaSuccess) {
    static_cast<void>(cudaGetLastError());
    instantiate(op);
  }
  require(cudaGraphLaunch(executable_.get(), nullptr));
  return {};
}

void ConditionalGraph::instantiate(cudaGraph_t op) {
  executable_.reset();
  cudaGraph_t graph = nullptr;
  require(cudaGraphCreate(&graph, 0));
  graph_.reset(graph, cudaGraphDestroy);

  cudaGraphNodeParams branch{};
  branch.type = cudaGraphNodeTypeConditional;
  branch.conditional.type = cudaGraphCondTypeIf;
  branch.conditional.size = 1;
  require(cudaGraphConditionalHandleCreate(&branch.conditional.handle, graph,
                                           /*defaultLaunchValue=*/1, cudaGraphCondAssignDefault));
  cudaGraphNode_t node = nullptr;
  require(cudaGraphAddNode(&node, graph, nullptr, nullptr, 0, &branch));
  require(cudaGraphAddChildGraphNode(&child_, branch.conditional.phGraph_out[0], nullptr, 0, op));

  cudaGraphExec_t executable = nullptr;
  require(cudaGraphInstantiate(&executable, graph));
  executable_.reset(executable, cudaGraphExecDestroy);
}

}  // namespace narrowbit::test
