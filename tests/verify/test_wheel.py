"""The wheel holds the whole package, and works outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import xpu_extension

ROOT = Path(__file__).parents[2]


def files_in(package):
    found = (Path(folder, name) for folder, _, names in os.walk(package, followlinks=True) for name in names)
    return {path.relative_to(package) for path in found if path.suffix != ".pyc"}


def test_the_demo_runs_from_an_installed_wheel(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"

    def python(*words):
        environment = {**os.environ, "PYTHONPATH": str(site)}
        done = subprocess.run([sys.executable, *words], cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    # A build in the checkout would take in whatever an earlier one left there.
    shutil.copytree(ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "tests"))
    python("-m", "pip", "wheel", "--no-index", "--no-deps", "--no-build-isolation", str(source))
    shutil.rmtree(source)
    (wheel,) = tmp_path.glob(f"xpu_extension-{xpu_extension.__version__}-*.whl")
    python("-m", "pip", "install", "--no-index", "--no-deps", "--no-compile", "--target", str(site), str(wheel))
    assert files_in(site / "xpu_extension") == files_in(ROOT / "xpu_extension")

    demo = "import sys, xpu_extension.__main__ as m; print(m.__file__); sys.exit(m.main(['demo']))"
    output = python("-c", demo)
    assert output.startswith(str(site)) and "The losses agree" in output
    block, compiled = output.split("After `compile(model)`")
    assert "native_layer_norm_backward" in block
    assert re.search(r" [1-9]\d* fused groups", compiled)
