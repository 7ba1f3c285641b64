"""The JSON file of measurements, which is refreshed a few workloads at a time."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# What the manual shows, relative to the root.
RESULTS = Path("benchmarks/results.json")


@dataclasses.dataclass(frozen=True)
class Record:
    """A `measure.Result`, and where it was measured."""

    workload: str
    variant: str
    shape: Sequence[int]
    peer: str
    unit: str
    ours_value: float
    peer_value: float
    platform: str
    device: str
    jax: str

    @property
    def ratio(self) -> float:
        return self.peer_value / self.ours_value


def load(path: Path) -> list[Record]:
    return [Record(**fields) for fields in json.loads(path.read_text())]


def merge_into(path: Path, new: Sequence[Record]) -> None:
    """Replaces all records of `new`'s workloads. A CPU's and a GPU's are kept apart."""

    def key(record: Record) -> tuple[str, str]:
        return record.platform, record.workload

    replaced = set(map(key, new))
    kept = [old for old in (load(path) if path.exists() else []) if key(old) not in replaced]
    lines = (json.dumps(dataclasses.asdict(record)) for record in sorted([*kept, *new], key=key))
    path.write_text("[\n" + ",\n".join(lines) + "\n]\n")
