"""Whether a step computed what eager PyTorch does. Call these outside any block."""

import torch

SEED = 1
# A bf16 loss moves in steps of up to 0.8%, and torch.compile draws other dropout masks.
LOSS_TOLERANCE = 0.02
# With random weights the loss says little and nothing about backward, so a gross error there is caught by this.
GRADIENT_TOLERANCE = 0.1


def disagreement(workload, result: torch.Tensor) -> str | None:
    """How the step that was just taken under `SEED`, and gave `result`, differs from eager's. None if it does not."""
    if not result.is_floating_point():  # tokens
        return differs("loss of the chosen tokens", *token_losses(workload, result), LOSS_TOLERANCE)
    norm = _gradient_norm(workload)
    torch.manual_seed(SEED)
    return differs("loss", result, workload.step(), LOSS_TOLERANCE) or differs(
        "gradient norm", norm, _gradient_norm(workload), GRADIENT_TOLERANCE
    )


def _gradient_norm(workload):
    gradients = [parameter.grad for parameter in workload.model.parameters() if parameter.grad is not None]
    return torch.stack([gradient.float().norm() for gradient in gradients]).norm()


@torch.no_grad()
def token_losses(workload, tokens):
    """Eager's loss on these tokens, and on its own choice at each position. Ties make equal tokens too much to ask."""
    logits = workload.model(torch.cat([workload.prompt, tokens[:, :-1]], dim=1)).logits[:, -tokens.shape[1] :]
    losses = -logits.float().log_softmax(-1)
    return losses.gather(-1, tokens[..., None]).mean(), losses.amin(-1).mean()


def differs(what, actual, expected, tolerance):
    actual, expected = float(actual), float(expected)
    agrees = abs(actual - expected) <= tolerance * abs(expected)
    return None if agrees else f"the {what} is {actual:.4g}, and eager's {expected:.4g}"
