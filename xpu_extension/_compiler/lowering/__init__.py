"""From ATen nodes to steps. Importing the modules with rules fills the table."""

from . import indexing, maps, reductions, views  # noqa: F401
