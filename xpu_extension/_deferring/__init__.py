"""An output layer that returns its logits unevaluated, so that a cross entropy can take them a chunk at a time."""
