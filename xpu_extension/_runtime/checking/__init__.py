"""`check=True`: running each served call on PyTorch's kernel too, and reporting where the two differ."""

from .checker import Checker
from .findings import Findings, Mismatch

__all__ = ["Checker", "Findings", "Mismatch"]
