"""`compile`: PyTorch captures the graphs, and our engines, plans and launchers run them."""
