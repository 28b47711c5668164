"""One file a pattern. Its `match` takes a region, and returns None if that is nothing like it.

If the region is like it but computes something else, `match` raises `Unrecognised` with the reason: a near miss.
"""

from . import channels_last, gated_mlp, gelu, row_norm

MATCHERS = row_norm.match, gelu.match, gated_mlp.match, channels_last.match
NAMES = "rms_norm", "layer_norm", "tanh_gelu", "quick_gelu", "gated_mlp", "group_norm", "instance_norm"
