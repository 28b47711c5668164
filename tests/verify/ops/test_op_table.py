"""The table of ops in the docs is the registry's."""

import pytest

from tests.op_table import PAGE, current_page, table
from xpu_extension.ops import OPS
from xpu_extension.ops.core.registry import Op, register


def test_the_table_is_up_to_date():
    assert PAGE.read_text(encoding="utf-8") == current_page(), "run `python -m tests.op_table`"


@pytest.mark.parametrize("names", [(), ("sinh",)], ids=str)
def test_a_new_op_needs_an_entry(names):
    with pytest.raises(ValueError, match="sinh"):
        table([*OPS.values(), Op("sinh", OPS["neg"].planner, names)])


def test_a_removed_op_loses_its_entry():
    assert "`roll`" in table(OPS.values())
    assert "`roll`" not in table([op for op in OPS.values() if op.overload != "roll"])


def test_an_overload_has_one_planner():
    with pytest.raises(ValueError, match="neg already has a planner"):
        register("neg", "neg")(OPS["neg"].planner)
