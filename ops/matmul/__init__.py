"""Matrix products, which stay PyTorch's. Only the copies that align their operands are ours."""
