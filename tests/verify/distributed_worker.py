"""What each rank of test_distributed.py runs. It leaves its hits in the folder given as its argument."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from tests.verify.compiler.against_eager import Gated, fusing
from tests.verify.deferring import models as deferring
from tests.verify.fusion.compare import assert_close, fused_ops, with_fused_copy
from tests.verify.fusion.modules import Layer, rows
from tests.verify.small_model import EVERYTHING, assert_served, build
from xpu_extension import compile, disable, enable, use_open_triton

STEPS = 2


def ddp(model, mesh):
    return DistributedDataParallel(model)


def fsdp2(model, mesh):
    fully_shard(model.mixer, mesh=mesh, reshard_after_forward=True)
    return fully_shard(model, mesh=mesh)


def tensor_parallel(model, mesh):
    plan = {
        "mixer.up": ColwiseParallel(use_local_output=False),
        "mixer.down": RowwiseParallel(),
        "head": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
        "norm": SequenceParallel(),
    }

    def shard_the_sequence(module, args):
        return DTensor.from_local(args[0], mesh, [Replicate()]).redistribute(mesh, [Shard(1)])

    model.norm.register_forward_pre_hook(shard_the_sequence)
    return parallelize_module(model, mesh, plan)


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def hits_under(parallelize, mesh, device):
    """Asserts that the losses, the last gradients and the weights are those of the same run on PyTorch's kernels."""

    def train(model, x, labels):
        model, losses = parallelize(model, mesh), []
        # The foreach kernels refuse a mix of DTensors and plain tensors.
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=False)
        for _ in range(STEPS):
            optimizer.zero_grad()
            loss = model(x, labels)
            loss.backward()
            optimizer.step()
            losses.append(whole(loss))
        return losses, [(whole(parameter), whole(parameter.grad)) for parameter in model.parameters()]

    batch_seed = 0 if parallelize is tensor_parallel else dist.get_rank()
    runs = [build(device, batch_seed) for _ in range(3)]
    native = train(*runs[0])
    with use_open_triton(device=device.type, strict=True) as block_report:
        in_a_block = train(*runs[1])
    # This also reaches the process group's own threads, which call `copy_`.
    default_report = enable(device=device.type, strict=True)
    by_default = train(*runs[2])
    disable()
    for ours, report in (in_a_block, block_report), (by_default, default_report):
        assert_served(report, EVERYTHING)
        torch.testing.assert_close(ours, native)
    return dict(block_report.hits)


def fused_ddp(model, mesh):
    return DistributedDataParallel(model)


def fused_fsdp2(model, mesh):
    for module in (model.norm, model.mlp.gate, model.mlp, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=True)
    return model


def hits_of_fused(parallelize, mesh, device):
    """Asserts that a fused model ends with the weights and gradients of its original."""

    def train(model):
        model = parallelize(model, mesh)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
        for _ in range(STEPS):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
        return [whole(tensor) for parameter in model.parameters() for tensor in (parameter, parameter.grad)]

    torch.manual_seed(0)
    module, fused = with_fused_copy(Layer(), device)
    torch.manual_seed(dist.get_rank())
    x = rows(device)
    with fused_ops(device) as report:
        ours = train(fused)
    assert_close(ours, train(module))
    return dict(report.hits)


def compiled_inside_ddp(model, mesh, compile):
    return DistributedDataParallel(compile(model), bucket_cap_mb=1e-4)


def compiled_around_ddp(model, mesh, compile):
    return compile(DistributedDataParallel(model, bucket_cap_mb=1e-4, gradient_as_bucket_view=True))


def compiled_fsdp2(model, mesh, compile):
    for module in (*model, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=True)
    return compile(model)


def hits_of_compiled(parallelize, mesh, device):
    """The same for a compiled model. DDP rebuilds its buckets after the first step."""

    def train(compile):
        torch.manual_seed(0)
        model = parallelize(nn.Sequential(Gated(), Gated()).to(device), mesh, compile)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
        torch.manual_seed(dist.get_rank())
        for _ in range(STEPS + 1):
            optimizer.zero_grad()
            model(3 * torch.randn(4, 8, device=device)).square().mean().backward()
            optimizer.step()
        return [whole(tensor) for parameter in model.parameters() for tensor in (parameter, parameter.grad)]

    with fusing(device) as report:
        ours = train(compile)
    torch.testing.assert_close(ours, train(lambda model: model))
    return dict(report.hits)


def deferring_ddp(model, mesh):
    """This option makes DDP search the outputs, and pass them through a function of its own."""
    return DistributedDataParallel(model, bucket_cap_mb=1e-4, find_unused_parameters=True)


def deferring_fsdp2(model, mesh):
    for module in (model.head, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=True)
    return model


def hits_of_deferring(parallelize, mesh, device):
    """The same with deferred logits, whose loss is first inside the model and then outside."""

    def train(change):
        torch.manual_seed(0)
        model = parallelize(change(deferring.Model().to(device)), mesh)
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0, foreach=False)
        torch.manual_seed(dist.get_rank())
        for is_inside in (True, False):
            optimizer.zero_grad()
            tokens = deferring.tokens_on(device)
            loss, logits = model(tokens, tokens) if is_inside else (None, model(tokens))
            (loss if is_inside else deferring.next_token_loss(logits, tokens)).backward()
            optimizer.step()
        return [logits.sin(), *[whole(one) for parameter in model.parameters() for one in (parameter, parameter.grad)]]

    for change in (deferring.compiled, deferring.fused):
        with use_open_triton(device=device.type, include=[]) as report:
            ours = train(change)
        torch.testing.assert_close(ours, train(lambda model: model))
        assert report.hits[deferring.DEFERRED] == 2 and deferring.reasons(report) <= {"forced by sin"}, str(report)
    return dict(report.hits)


SCHEMES = {
    hits_under: (ddp, fsdp2, tensor_parallel),
    hits_of_fused: (fused_ddp, fused_fsdp2),
    hits_of_compiled: (compiled_inside_ddp, compiled_around_ddp, compiled_fsdp2),
    hits_of_deferring: (deferring_ddp, deferring_fsdp2),
}


def main(device_type, folder):
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device = torch.device("cpu") if device_type == "cpu" else torch.device(device_type, rank)
    if device_type != "cpu":
        torch.accelerator.set_device_index(rank)
    backend = dist.get_default_backend_for_device(device)
    dist.init_process_group(backend, Path(folder, "store").as_uri(), rank=rank, world_size=ranks)
    mesh = init_device_mesh(device_type, (ranks,))
    for run, schemes in SCHEMES.items():
        for parallelize in schemes:
            hits = run(parallelize, mesh, device)
            Path(folder, f"{parallelize.__name__}-{rank}.json").write_text(json.dumps(hits))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
