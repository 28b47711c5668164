"""Time each recipe natively and our way, and show how far the verdict of `run --compare` is from those timings.

The three runs of a recipe are separate processes. They take turns, so that the host's drift affects all of them.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from tests.benchmark.checks import default_device, is_small
from tests.benchmark.processes import ROOT
from tests.benchmark.tables import markdown
from xpu_extension._launchers.cpp_build import BuildError, load_launcher

RECIPES = {
    "trainer_peft": ["--compile"],
    "lightning_module": ["--compile"],
    "diffusers_pipeline": ["--compile"],
    "torchvision_loop": [],
    "generate": ["--compile"],
}
"""The options of `run` that stand for each one's line."""
SIDES = "native", "ours"
STEPS = 70


class Run:
    """A process that is stopped except during its turns."""

    def __init__(self, recipe: str, way: str, device: str, folder: Path) -> None:
        self.log, self.report = (folder / f"{recipe}-{way}.{suffix}" for suffix in ("log", "json"))
        ours = ["-m", "xpu_extension", "run", "--device", device, *RECIPES[recipe]]
        prefix = {"native": [], "ours": ours, "compare": [*ours, "--compare", "--report", str(self.report)]}[way]
        script = [str(ROOT / "examples" / f"{recipe}.py"), "--plain", "--steps", str(STEPS)]
        command = [sys.executable, *prefix, "-m", "tests.benchmark.verdicts.paced", *script]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command + ["--tiny"] * is_small(device), cwd=ROOT, stdout=log, stderr=subprocess.STDOUT
            )

    def wait(self) -> bool:
        """Until its turn ends. Tell whether it has another."""
        if os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT).si_code == os.CLD_STOPPED:
            return True
        if self.process.wait():
            raise RuntimeError(f"{self.log.stem} failed:\n{self.log.read_text()}")
        return False

    def take_turn(self) -> bool:
        self.process.send_signal(signal.SIGCONT)
        return self.wait()

    def median_ms(self) -> float:
        """By the recipe's own clock."""
        return float(re.findall(r"median step ([\d.]+) ms", self.log.read_text())[-1])


def measure(recipes: list[str], device: str, folder: Path) -> Iterator[tuple[str, dict[str, tuple[float, float]]]]:
    """For each recipe and side, the median step of the verdict and of the separate run."""
    with ExitStack() as stack:

        def start(way: str) -> list[Run]:
            runs = [Run(recipe, way, device, folder) for recipe in recipes]
            for run in runs:
                stack.enter_context(run.process)
                stack.callback(run.process.kill)
            return runs

        def warmed_up(runs: list[Run]) -> list[Run]:
            for run in runs:
                run.wait()
            return runs

        # Ours compile meanwhile. The first steps of all three ways would not fit on the device together.
        compiling = start("ours")
        ways = warmed_up(start("native")), warmed_up(start("compare")), warmed_up(compiling)
        for recipe, native, compare, ours in zip(recipes, *ways, strict=True):
            running = [native, compare, ours]
            while running := [run for run in running if run.take_turn()]:
                pass
            verdict = json.loads(compare.report.read_text())["verdict"]
            pairs = zip(SIDES, (native, ours), strict=True)
            yield recipe, {side: (verdict[side]["median_ms"], run.median_ms()) for side, run in pairs}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tests.benchmark.verdicts", description=__doc__)
    parser.add_argument("--recipes", nargs="+", choices=list(RECIPES), default=list(RECIPES), help="default: all")
    parser.add_argument("--output", type=Path, help="a folder in which to keep each run's output")
    options, device = parser.parse_args(), default_device()
    if not is_small(device):
        with suppress(BuildError):  # or ours could be timed on the Python launcher, while the other is built
            load_launcher()
    table = [["median step, ms", *(title for side in SIDES for title in (f"{side}, verdict", "separate", "apart"))]]
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.output or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        for recipe, sides in measure(list(dict.fromkeys(options.recipes)), device, folder):
            print(f"{recipe}: {sides}", flush=True)
            cells = [(f"{one:.1f}", f"{other:.1f}", f"{one / other - 1:+.1%}") for one, other in sides.values()]
            table.append([recipe, *(cell for side in cells for cell in side)])
    print(f"\n{markdown(table)}")
    if is_small(device):
        print("No GPU: these are times of tiny models in the interpreter, and mean nothing.")


if __name__ == "__main__":
    main()
