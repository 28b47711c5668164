"""Random token sequences of uneven lengths, for Hugging Face's Trainer."""

import torch
from torch.nn.utils.rnn import pad_sequence


def random_examples(count, longest, vocabulary):
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(2, longest + 1, (count,), generator=generator).tolist()
    return [{"input_ids": torch.randint(vocabulary, (length,), generator=generator)} for length in lengths]


def pad_to_longest(examples):
    rows = [example["input_ids"] for example in examples]
    labels = pad_sequence(rows, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp_min(0), "attention_mask": (labels >= 0).long(), "labels": labels}
