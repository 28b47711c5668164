"""Lets a patched model take turns with its unpatched self, on one copy of the weights."""

from contextlib import contextmanager

_ABSENT = object()


class Patch:
    """The attributes of `owners` that change between its creation and `set_aside()`."""

    def __init__(self, *owners):
        self._originals = [(vars(owner), dict(vars(owner))) for owner in owners]
        self._aside = []

    def set_aside(self):
        """Undo the changes but keep them, with whatever they have traced or cached."""
        self._aside = [
            (attributes, name, original.get(name, _ABSENT))
            for attributes, original in self._originals
            for name, value in attributes.items()
            if value is not original.get(name, _ABSENT)
        ]
        self._swap()

    @contextmanager
    def applied(self):
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self):
        for index, (attributes, name, value) in enumerate(self._aside):
            self._aside[index] = attributes, name, attributes.pop(name, _ABSENT)
            if value is not _ABSENT:
                attributes[name] = value
