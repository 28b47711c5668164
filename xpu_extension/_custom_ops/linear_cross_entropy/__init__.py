"""A linear layer and a cross entropy as one op, which holds only a chunk of the logits at a time."""
