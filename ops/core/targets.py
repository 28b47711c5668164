"""The GPUs that kernels can be compiled for on any machine."""

from typing import NamedTuple

from .plan import Device


class Target(NamedTuple):
    backend: str
    architecture: int | str
    """With `backend`, as Triton names them."""
    device: Device
    """What the planners are told."""


H100 = Device("cuda", multiprocessors=132, warp_size=32, shared_bytes=232448)

TARGETS = {
    "sm_80": Target("cuda", 80, Device("cuda", multiprocessors=108, warp_size=32, shared_bytes=166912)),
    "sm_90": Target("cuda", 90, H100),
    "sm_100": Target("cuda", 100, Device("cuda", multiprocessors=148, warp_size=32, shared_bytes=232448)),
    "gfx942": Target("hip", "gfx942", Device("cuda", multiprocessors=304, warp_size=64, shared_bytes=65536)),
}
