"""Naming a back end of `torch.compile` without importing Dynamo."""

import sys

_REGISTRY = "torch._dynamo.backends.registry"


class _Offer:
    """As an import hook it finds nothing, and only waits for Dynamo's registry."""

    def __init__(self, name: str, target: str) -> None:
        self.name, self.target = name, target

    def find_spec(self, *_: object) -> None:
        if (backends := getattr(sys.modules.get(_REGISTRY), "_BACKENDS", None)) is None:
            return
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]  # the old list is being read
        from importlib.metadata import EntryPoint

        backends.setdefault(self.name, EntryPoint(self.name, self.target, "torch_dynamo_backends"))


def offer_backend(name: str, target: str) -> None:
    """Does what the package's entry point does, for a source checkout that has none."""
    sys.meta_path.insert(0, offer := _Offer(name, target))
    offer.find_spec()
