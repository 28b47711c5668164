"""DDP, FSDP2 and tensor parallelism under torchrun: two gloo ranks on the CPU, or one rank for each GPU."""

import json
import os
import subprocess
import sys

import pytest
import torch

from tests.verify.distributed_worker import STEPS
from tests.verify.fresh_process import HANG_SECONDS, ROOT

# The ranks meet through files and talk on loopback, so that nothing listens on the network.
LOCAL_ONLY = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}


def torchrun(ranks, folder, *arguments):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1"]
    command += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={folder / 'rendezvous'}"]
    environment = {**os.environ, **LOCAL_ONLY, "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(
        [*command, *arguments], cwd=ROOT, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        try:
            output, _ = process.communicate(timeout=HANG_SECONDS)
        finally:
            process.terminate()  # unlike a kill, this lets torchrun stop its ranks
    assert process.returncode == 0, output


@pytest.mark.skipif(sys.platform != "linux", reason="it names Linux's loopback interface")
def test_every_rank_matches_native_and_is_served(device, tmp_path):
    ranks = 2 if device.type == "cpu" else torch.accelerator.device_count()
    torchrun(ranks, tmp_path, "-m", "tests.verify.distributed_worker", device.type, str(tmp_path))
    for scheme in ("ddp", "fsdp2", "tensor_parallel"):
        for rank in range(ranks):
            hits = json.loads((tmp_path / f"{scheme}-{rank}.json").read_text())
            assert hits["native_layer_norm_backward"] == hits["cross_entropy"] == STEPS, (scheme, rank)
    for scheme in ("fused_ddp", "fused_fsdp2"):
        for rank in range(ranks):
            hits = json.loads((tmp_path / f"{scheme}-{rank}.json").read_text())
            assert hits["fused_norm_backward"] == hits["fused_activation_backward"] == STEPS, (scheme, rank)
    for scheme in ("compiled_inside_ddp", "compiled_around_ddp", "compiled_fsdp2"):
        for rank in range(ranks):
            hits = json.loads((tmp_path / f"{scheme}-{rank}.json").read_text())
            assert hits["fused_group"] >= 4 * (STEPS + 1), (scheme, rank)  # each layer, in both passes
    for scheme in ("deferring_ddp", "deferring_fsdp2"):
        for rank in range(ranks):
            assert json.loads((tmp_path / f"{scheme}-{rank}.json").read_text())["deferred_logits"] == 2, (scheme, rank)
