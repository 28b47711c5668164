"""Ops of our own: their public functions, their `torch.library` definitions, and what runs where no kernel does."""
