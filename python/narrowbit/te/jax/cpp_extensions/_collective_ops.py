"""The names that ask for a matmul to overlap its sequence-parallel collective."""

import dataclasses
import enum


class CollectiveOp(enum.Enum):
    """What happens to the sequence along `tpsp_resource`: before the matmul, or after it."""

    NONE = 0
    ALL_GATHER = 1
    REDUCE_SCATTER = 2

    @property
    def is_none(self) -> bool:
        return self == CollectiveOp.NONE

    @property
    def is_all_gather(self) -> bool:
        return self == CollectiveOp.ALL_GATHER

    @property
    def is_reduce_scatter(self) -> bool:
        return self == CollectiveOp.REDUCE_SCATTER


_OPPOSITES = {
    CollectiveOp.NONE: CollectiveOp.NONE,
    CollectiveOp.ALL_GATHER: CollectiveOp.REDUCE_SCATTER,
    CollectiveOp.REDUCE_SCATTER: CollectiveOp.ALL_GATHER,
}


@dataclasses.dataclass(frozen=True)
class CollectiveOpSet:
    """A forward collective and its transpose."""

    forward: CollectiveOp
    backward: CollectiveOp

    def __post_init__(self) -> None:
        if self.forward not in _OPPOSITES or self.backward != _OPPOSITES[self.forward]:
            raise ValueError(
                f"CollectiveOpSet: forward is {self.forward} and backward is {self.backward}; "
                "pass a CollectiveOp to CollectiveOpSet.create, which pairs it with its opposite."
            )

    @staticmethod
    def create(forward_collective_op: CollectiveOp) -> "CollectiveOpSet":
        backward = _OPPOSITES.get(forward_collective_op, CollectiveOp.NONE)
        return CollectiveOpSet(forward_collective_op, backward)


noop_collective_op_set = CollectiveOpSet.create(CollectiveOp.NONE)


def collective_gemm_bootstrap(
    num_total_devices: int,
    num_devices_per_process: int,
    process_id: int,
    tensor_parallel_size: int,
    num_max_streams: int = 3,
    compute_stream_priority: int = 0,
    communication_stream_priority: int = 0,
    num_sm_for_communication: int = 2,
    use_ce: bool = True,
    aggregate_all_gather: bool = False,
    use_cublasmp: bool = False,
) -> None:
    """Only checks the counts. XLA owns the communicators and streams that the rest would tune."""
    groups = num_devices_per_process, tensor_parallel_size
    if any(size < 1 or num_total_devices % size for size in groups):
        raise ValueError(
            f"collective_gemm_bootstrap: num_devices_per_process and tensor_parallel_size are "
            f"{groups}; pass divisors of num_total_devices, {num_total_devices}."
        )
    if not 0 <= process_id < (processes := num_total_devices // num_devices_per_process):
        raise ValueError(
            f"collective_gemm_bootstrap: process_id is {process_id}; pass one below {processes}."
        )
