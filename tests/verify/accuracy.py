"""The accuracy rule: we may be only so much further from float64 than PyTorch's own kernel is.

Errors are divided by max(|reference|, rms(reference)), so that an element which cancels to almost nothing does not
decide the outcome. Ours may be 5 times native's for the largest error (MARE) and 1.5 times for the mean (MERE) and
the root mean square (RMSE), plus about one unit in the last place.
"""

import math

import torch
from torch.utils._pytree import tree_leaves

RATIOS = {"MARE": 5.0, "MERE": 1.5, "RMSE": 1.5}
# Errors within a row are correlated, so among fewer than this luck can make an equally good kernel look worse.
POOL_ELEMENTS = 8192
POOL_DRAWS = 64
# A float64 result has no better reference. This is 4,000 times finer than any step taken in float32.
FLOAT64_TOLERANCE = 2.0**-36


def assert_accurate(ours, native, reference, redraw=None):
    """Assert that `ours` is as close to the float64 `reference` as `native` is.

    Each argument is a tensor, None or a nested tuple of them. NaN and infinities must be where native has them, and
    integers must equal native's. Call this with the overrides off.

    `redraw()` returns another (ours, native, reference) from fresh random inputs. A small output that misses the
    rule is then judged on a pool of draws, itself included. Pass it when an output has only a few elements.
    """
    draws = [_outputs(ours, native, reference)]
    for index, output in enumerate(draws[0]):
        problem = _problem(*output)
        pooled = 1
        while problem and redraw and pooled < POOL_DRAWS and pooled * output[0].numel() < POOL_ELEMENTS:
            pooled *= 4
            draws += [_outputs(*redraw()) for _ in range(pooled - len(draws))]
            problem = _problem(*(torch.stack(side) for side in zip(*(draw[index] for draw in draws), strict=True)))
        assert not problem, f"output {index}, {output[0].dtype} {tuple(output[0].shape)}: {problem}"


def _outputs(*results):
    """One (ours, native, reference) for each tensor in the results."""
    outputs = []
    for ours, native, reference in zip(*map(tree_leaves, results), strict=True):
        assert (ours is None) == (native is None), "an output is None on one side only"
        if native is not None:
            assert ours.dtype == native.dtype, f"dtype {ours.dtype}, native has {native.dtype}"
            assert ours.shape == native.shape == reference.shape, f"shape {ours.shape}, native has {native.shape}"
            outputs.append((ours.detach(), native.detach(), reference.detach()))
    return outputs


def _problem(ours, native, reference):
    """How `ours` breaks the rule, or None."""
    if not ours.is_floating_point():
        return None if torch.equal(ours, native) else f"{int((ours != native).sum())} elements differ from native's"
    for special in (torch.isnan, torch.isposinf, torch.isneginf):
        if not torch.equal(special(ours), special(native)):
            return f"{special.__name__} differs from native's"

    finite = native.isfinite() & reference.isfinite()
    count = int(finite.sum())
    if count == 0:
        return None
    reference = reference.double().where(finite, 0.0)
    peak = float(reference.abs().max())
    # Squaring after the division keeps 1e200 from overflowing. Against all zeros, errors are absolute.
    rms = peak * math.sqrt(float((reference / peak).square().sum()) / count) if peak else 1.0
    scale = reference.abs().clamp_min(max(rms, torch.finfo(ours.dtype).tiny))

    def measure(result):
        error = (result.double().where(finite, 0.0) - reference).abs_().div_(scale)
        rmse = math.sqrt(float(error.square().sum()) / count)
        return {"MARE": float(error.max()), "MERE": float(error.sum()) / count, "RMSE": rmse}

    our_errors, native_errors = measure(ours), measure(native)
    for metric, ratio in RATIOS.items():
        limit = ratio * native_errors[metric] + _allowance(metric, ours.dtype, count)
        if not our_errors[metric] <= limit:
            return f"{metric} is {our_errors[metric]:.3g}, over {limit:.3g} (native: {native_errors[metric]:.3g})"
    return None


def _allowance(metric, dtype, count):
    if dtype == torch.float64:
        return FLOAT64_TOLERANCE
    ulp = torch.finfo(dtype).eps
    if metric == "MARE":
        return ulp
    # Any one half-precision element may round the other way, but a whole ulp on the average would hide truncation.
    return max(ulp / math.sqrt(count), torch.finfo(torch.float32).eps)
