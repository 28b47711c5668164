"""The requirements admit the builds that vendors ship."""

import re

import pytest
from packaging.requirements import Requirement

from tests.verify.fresh_process import ROOT


@pytest.mark.parametrize(
    ("name", "version", "admitted"),
    [
        ("torch", "2.11.0a0+eb65b36914.nv26.2", True),
        ("torch", "2.11.0.dev20260115+cu128", True),
        ("torch", "2.13.0+cpu", True),
        ("torch", "2.10.1", False),
        ("triton", "3.6.0+git9844da95.nv26.2", True),
        ("triton", "3.6.0rc1", True),
        ("triton", "3.5.1", False),
    ],
)
def test_versions(name, version, admitted):
    text = re.search(rf'"({name}>[^"]*)"', (ROOT / "pyproject.toml").read_text())[1]
    assert Requirement(text).specifier.contains(version, prereleases=True) == admitted
