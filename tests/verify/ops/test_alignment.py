"""A plan made for aligned pointers is not replayed on misaligned ones."""

import pytest

from tests.verify.compare import check
from tests.verify.op_rows import rows

pytestmark = pytest.mark.usefixtures("each_launcher")

AT_OFFSET = dict(rows("OFFSETS"))


@pytest.mark.parametrize("operand", AT_OFFSET)
def test_one_shape_at_several_storage_offsets(operand, device):
    for offset in (0, 1, 4, 8):
        check(AT_OFFSET[operand](offset), device)
