"""The measurements of one run, saved after every change so that a killed run keeps what it had.

`groups[group][case][column]` is an entry. Columns are "floor", "native", "ours" and the peers. An entry holds
`device_us`, `latency_us`, `scratch_bytes` or `host_us`, and an `error` if they do not count.

A model's columns are "native", "cold", "ours", "fused", "liger" and "compile", one for each process. All hold
`first_step_s`. The last four also hold `step_ms` and `peak_bytes`, and the same with `eager_` in front for the eager
steps in their process. "fused" adds `fuse_s` and `fused_modules`, and has `unchanged` instead of any step where `fuse`
leaves the step as it was.

A whole step's columns are "native", "ours", "fused", "compiled" (our `compile`), "compile" (PyTorch's) and "graphs"
(its reduce-overhead mode).
Each holds the figures of a model's "ours", with
`device_ms`, the `losses` of its first steps, and `side_by_side` if those shared the machine. The group of logits
has the same without the eager steps, or `tokens` for the longest sequence.

A cold start's columns are "native", "ours" and "background", with `entering_s`, `first_step_s` and `served_s`.
"""

import json
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

import torch

HOST_GROUP = "host"
MODEL_GROUP = "models"
STEP_GROUP = "steps"
PYTORCHS_COMPILERS = "compile", "graphs"
LOGITS_GROUP = "logits"
COLD_GROUP = "cold"


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:240]


@dataclass
class Results:
    device: str
    card: str | None  # None without a GPU
    versions: dict[str, str]
    groups: dict[str, dict[str, dict[str, dict]]] = field(default_factory=dict)
    peers: list[str] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)  # by column, why it is missing or incomplete
    path: Path | None = None

    @classmethod
    def start(cls, device, **fields) -> "Results":
        device = torch.device(device)
        versions = {"torch": str(torch.__version__)} | {
            found.name: found.version for found in metadata.distributions(name="triton")
        }
        return cls(
            str(device), torch.cuda.get_device_name(device) if device.type == "cuda" else None, versions, **fields
        )

    @classmethod
    def load(cls, path: Path) -> "Results":
        return cls(**json.loads(path.read_text()), path=path)

    @classmethod
    def merged(cls, paths: list[Path]) -> "Results":
        """Several runs as one. Where two have the same entry, the later file's counts."""
        merged, *others = map(cls.load, paths)
        for other in others:
            ours, theirs = ({"card": run.card} | run.versions for run in (merged, other))
            if differing := [name for name in theirs if ours.get(name, theirs[name]) != theirs[name]]:
                raise ValueError(f"{other.path} differs from the files before it in {', '.join(differing)}")
            merged.versions |= other.versions
            merged.failures |= other.failures
            merged.peers = list(dict.fromkeys(merged.peers + other.peers))
            for group, rows in other.groups.items():
                for name, row in rows.items():
                    merged.groups.setdefault(group, {}).setdefault(name, {}).update(row)
        merged.path = None
        return merged

    def save(self):
        if self.path is not None:
            draft = self.path.with_suffix(".partial")
            draft.write_text(json.dumps({key: value for key, value in vars(self).items() if key != "path"}, indent=1))
            draft.replace(self.path)

    def count(self) -> int:
        return sum(len(row) for rows in self.groups.values() for row in rows.values())

    def lacks(self, case, column: str) -> bool:
        """Whether this run covers the case and has not tried the column yet."""
        return case.group in self.groups and column not in self.groups[case.group].get(case.name, {})

    def put(self, group: str, name: str, column: str, entry: dict):
        self.groups.setdefault(group, {}).setdefault(name, {})[column] = entry
        self.save()

    @contextmanager
    def record(self, case, column: str):
        """Yield the entry to fill in. It is marked as failed until the block ends well."""
        entry = {"error": "the process crashed or ran out of time"}
        self.put(case.group, case.name, column, entry)
        try:
            yield entry
            del entry["error"]
        except Exception as error:
            entry["error"] = describe(error)
            raise
        finally:
            self.save()
