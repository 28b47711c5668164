"""Which rows and columns are measured."""

from tests.benchmark.logits.measurement import BUDGET_BYTES, CHANGES, LAYERS, LONGEST, LOSSES, STEPS, measure
from tests.benchmark.results import LOGITS_GROUP, Results
from tests.benchmark.whole_steps.agreement import checked
from tests.benchmark.whole_steps.schedule import CONTEXT_BYTES, Job, Schedule, usable_memory
from tests.benchmark.whole_steps.workloads import WORKLOADS

ROWS = *LAYERS, *STEPS, LONGEST
SHARE_OF_EAGERS_PEAK = {"native": 1, "undeferred": 0.65, "fused": 0.55}  # estimates; any other column's is under half


def measure_logits(results: Results, seconds: float, most_jobs: int) -> bool:
    """Tell whether all of ours and eager's count."""

    def needs(name, column):
        if name == LONGEST:
            return 1.15 * BUDGET_BYTES
        eager = 20 if name in LAYERS else WORKLOADS[name].gigabytes
        return 1e9 * eager * SHARE_OF_EAGERS_PEAK.get(column, 0.25 if name in LAYERS else 0.45)

    # The slowest to start go first.
    cells = [(name, column) for column in reversed(CHANGES) for name in (LONGEST, *STEPS)]
    cells += [(name, column) for name in LAYERS for column in LOSSES]
    jobs = [
        Job(name, column, needs(name, column) + CONTEXT_BYTES)
        for name, column in cells
        if (results.card or name != LONGEST) and (column != "liger" or (results.card and "liger" in results.peers))
    ]
    Schedule(results, jobs, usable_memory(results), most_jobs, seconds, LOGITS_GROUP, measure).run()
    rows = checked(results.groups[LOGITS_GROUP]).values()
    return not any("error" in row[column] for row in rows for column in row if column != "liger")
