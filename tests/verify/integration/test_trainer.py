"""Hugging Face's Trainer, with dynamic padding, accumulation, clipping and a resumed run."""

import pytest
import torch

from tests.padded_text import pad_to_longest, random_examples
from tests.verify.integration.test_training import LAYER_NORM, LOSS_TOLERANCE, WIDTH
from tests.verify.small_model import assert_served

STEPS, SAVED_AT, BATCH, ACCUMULATION, MAX_NORM = 4, 2, 2, 2, 0.5


def train(folder, device, resume=None):
    """The loss of each batch, and the gradient's norm at each step."""
    pytest.importorskip("accelerate")
    transformers = pytest.importorskip("tests.model_libraries").transformers
    losses = []

    class Trainer(transformers.Trainer):
        def training_step(self, *args, **kwargs):
            loss = super().training_step(*args, **kwargs)
            losses.append(loss.item())
            return loss

    torch.manual_seed(0)
    # Dropout stays on: a resumed run must also find the random stream where it was.
    config = transformers.GPT2Config(
        vocab_size=WIDTH, n_embd=WIDTH, n_inner=WIDTH, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=STEPS,
        save_steps=SAVED_AT,
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=ACCUMULATION,
        max_grad_norm=MAX_NORM,
        learning_rate=5e-4,
        logging_steps=1,
        use_cpu=device.type == "cpu",
        dataloader_pin_memory=False,
        disable_tqdm=True,
        report_to="none",
    )
    examples = random_examples(STEPS * BATCH * ACCUMULATION, longest=8, vocabulary=WIDTH)
    trainer = Trainer(transformers.GPT2LMHeadModel(config), arguments, pad_to_longest, examples)
    trainer.train(resume_from_checkpoint=resume)
    return losses, [entry["grad_norm"] for entry in trainer.state.log_history if "grad_norm" in entry]


def test_a_run_and_its_resumption_track_native(block, device, tmp_path):
    if device.type != "cpu" and torch.accelerator.device_count() > 1:
        pytest.skip("with several GPUs, Trainer runs the model on threads of its own")
    native_losses, native_norms = train(tmp_path / "native", device)
    assert min(native_norms) > MAX_NORM
    for done, resume in (0, None), (SAVED_AT, str(tmp_path / "ours-0" / f"checkpoint-{SAVED_AT}")):
        with block(strict=True) as report:
            losses, norms = train(tmp_path / f"ours-{done}", device, resume)
        assert_served(report, [*LAYER_NORM, "add.Tensor", "mul.Tensor", "cross_entropy_backward"])
        assert report.hits["cross_entropy"] == (STEPS - done) * ACCUMULATION
        expected = native_losses[done * ACCUMULATION :], native_norms
        torch.testing.assert_close((losses, norms), expected, rtol=LOSS_TOLERANCE, atol=0)
