"""One file a pattern. Its `match` takes a region, and returns None if that is nothing like it.

If the region is like it but computes something else, `match` raises `Unrecognised` with the reason: a near miss.
"""

from . import channels_last, gated_mlp, gelu, row_norm

MATCHERS = row_norm.match, gelu.match, gated_mlp.match, channels_last.match
OVERLOADS = {
    **dict.fromkeys(("rms_norm", "layer_norm"), "fused_norm"),
    **dict.fromkeys(("tanh_gelu", "quick_gelu", "gated_mlp"), "fused_activation"),
    **dict.fromkeys(("group_norm", "instance_norm"), "channels_last_norm"),
}
"""The op that runs each pattern."""
