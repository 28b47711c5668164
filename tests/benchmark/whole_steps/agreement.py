"""Whether each column's losses are eager's. The two come from different processes, and maybe from different runs."""

from tests.benchmark.models.agreement import LOSS_TOLERANCE, differs
from tests.benchmark.results import PYTORCHS_COMPILERS
from tests.benchmark.whole_steps.workloads import WORKLOADS

# Both compilers draw other dropout masks, and some losses here are means over a few dozen samples.
OTHER_MASKS_TOLERANCE = 0.05


def checked(rows: dict) -> dict:
    """The rows, the workloads' first, with an error in each entry whose losses are not known to agree."""
    return {
        name: {column: _checked(entry, column, rows[name]) for column, entry in rows[name].items()}
        for name in WORKLOADS | rows
        if name in rows
    }


def loss_gap(row: dict, column: str) -> float | None:
    """The largest relative difference from eager's loss in any step."""
    ours, eager = (row.get(side, {}).get("losses") for side in (column, "native"))
    return max(abs(a / b - 1) for a, b in zip(ours, eager, strict=True)) if ours and eager else None


def _checked(entry, column, row):
    if "error" in entry or "losses" not in entry:
        return entry
    if not (expected := row.get("native", {}).get("losses")):
        return entry | {"error": "there are no losses of eager's to compare with"}
    tolerance = OTHER_MASKS_TOLERANCE if column in ("compiled", "undeferred", *PYTORCHS_COMPILERS) else LOSS_TOLERANCE
    for step, pair in enumerate(zip(entry["losses"], expected, strict=True), 1):
        if error := differs(f"loss of step {step}", *pair, tolerance):
            return entry | {"error": error}
    return entry
