"""A fused model can be copied, stored and moved, and stays fused."""

import base64
import copy
import io
import pickle

import pytest
import torch
from torch import nn

from tests.verify.fusion.compare import check_agrees, fused_ops, with_fused_copy
from tests.verify.fusion.modules import WIDTH, Layer, LlamaRMSNorm, rows
from xpu_extension import fuse, unfuse

# A fused LlamaRMSNorm without its weight. Stored models must open in later releases, so never make this anew.
STORED = """
gAJjdGVzdHMudmVyaWZ5LmZ1c2lvbi5tb2R1bGVzCkxsYW1hUk1TTm9ybQpxACmBcQF9cQIoWAgAAAB0cmFpbmluZ3EDiFgLAAAAX3BhcmFtZXRlcnNx
BH1xBVgGAAAAd2VpZ2h0cQZOc1gIAAAAX2J1ZmZlcnNxB31xCFgbAAAAX25vbl9wZXJzaXN0ZW50X2J1ZmZlcnNfc2V0cQljX19idWlsdGluX18Kc2V0
CnEKXXELhXEMUnENWBMAAABfYmFja3dhcmRfcHJlX2hvb2tzcQ5jY29sbGVjdGlvbnMKT3JkZXJlZERpY3QKcQ8pUnEQWA8AAABfYmFja3dhcmRfaG9v
a3NxEWgPKVJxElgWAAAAX2lzX2Z1bGxfYmFja3dhcmRfaG9va3ETTlgOAAAAX2ZvcndhcmRfaG9va3NxFGgPKVJxFVgaAAAAX2ZvcndhcmRfaG9va3Nf
d2l0aF9rd2FyZ3NxFmgPKVJxF1gcAAAAX2ZvcndhcmRfaG9va3NfYWx3YXlzX2NhbGxlZHEYaA8pUnEZWBIAAABfZm9yd2FyZF9wcmVfaG9va3NxGmgP
KVJxG1geAAAAX2ZvcndhcmRfcHJlX2hvb2tzX3dpdGhfa3dhcmdzcRxoDylScR1YEQAAAF9zdGF0ZV9kaWN0X2hvb2tzcR5oDylScR9YFQAAAF9zdGF0
ZV9kaWN0X3ByZV9ob29rc3EgaA8pUnEhWBoAAABfbG9hZF9zdGF0ZV9kaWN0X3ByZV9ob29rc3EiaA8pUnEjWBsAAABfbG9hZF9zdGF0ZV9kaWN0X3Bv
c3RfaG9va3NxJGgPKVJxJVgIAAAAX21vZHVsZXNxJn1xJ1gDAAAAZXBzcShHP1BiTdLxqfxYBwAAAGZvcndhcmRxKWN4cHVfZXh0ZW5zaW9uLl9mdXNp
b24uZm9yd2FyZApGdXNlZEZvcndhcmQKcSpoAVgKAAAAZ3JvdXBfbm9ybXErhXEshnEtUnEuWBYAAABfeHB1X2V4dGVuc2lvbl9mb3J3YXJkcS9oLlgc
AAAAX3JlcGxpY2F0ZV9mb3JfZGF0YV9wYXJhbGxlbHEwY19fYnVpbHRpbl9fCmdldGF0dHIKcTFoLlgJAAAAcmVwbGljYXRlcTKGcTNScTR1Yi4=
"""


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), saved_and_loaded],
    ids=["deepcopy", "pickle", "torch.save"],
)
def test_a_copy_is_fused_and_independent(duplicate, device):
    module, fused = with_fused_copy(Layer(), device)
    hits = check_agrees(module, fused, rows(device))
    twin = duplicate(fused)
    fused.norm.eps = 0.5
    nn.init.zeros_(fused.mlp.up.weight)
    unfuse(fused)
    del fused
    assert check_agrees(module, twin, rows(device)) == hits


def test_a_model_stored_by_the_first_release(device):
    stored, module = pickle.loads(base64.b64decode(STORED)), LlamaRMSNorm().to(device)
    stored.weight = module.weight
    assert check_agrees(module, stored, rows(device))["fused_norm"] == 1
    unfuse(stored)
    assert not check_agrees(module, stored, rows(device))


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_loads_into_a_model_fused_on_meta(assign, device):
    module = Layer().to(device)
    with torch.device("meta"):
        fused = Layer()
        assert len(fuse(fused)) == 2
        assert fused(torch.empty(2, WIDTH)).is_meta
    (fused if assign else fused.to_empty(device=device)).load_state_dict(module.state_dict(), assign=assign)
    assert check_agrees(module, fused, rows(device))


def test_to_another_dtype_and_device(device):
    module, fused = with_fused_copy(Layer(), "cpu")
    fused(rows("cpu"))
    for dtype in (torch.float32, torch.bfloat16):
        with fused_ops(device) as report:
            assert fused.to(device, dtype)(rows(device, dtype)).dtype == dtype
        assert report.hits.total() == 2
    assert check_agrees(module.to(device, torch.bfloat16).float(), fused.float(), rows(device))


def test_a_replica_uses_its_own_weight(device):
    """These are the steps of `nn.parallel.replicate`, which needs GPUs."""
    module, fused = with_fused_copy(LlamaRMSNorm(), device)
    replica, x = fused._replicate_for_data_parallel(), rows(device)
    replica.weight = fused.weight * 2
    with fused_ops(device) as report:
        torch.testing.assert_close((replica(x), fused(x)), (module(x) * 2, module(x)))
    assert report.hits["fused_norm"] == 2


@pytest.mark.gpu
def test_replicate(device):
    module, fused = with_fused_copy(Layer(), device)
    x = rows(device)
    (replica,) = nn.parallel.replicate(fused, [x.device])
    with fused_ops(device) as report:
        torch.testing.assert_close(replica(x), module(x))
    assert report.hits.total() == 2


def test_a_shallow_copy_has_to_be_fused_again(device):
    module, fused = with_fused_copy(LlamaRMSNorm(), device)
    twin = copy.copy(fused)
    del fused
    with pytest.raises(ReferenceError, match="call fuse on the copy"):
        twin(rows(device))
    fuse(twin)
    assert check_agrees(module, twin, rows(device))
