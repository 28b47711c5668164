"""Installing the overrides in PyTorch's dispatcher, and removing them."""
