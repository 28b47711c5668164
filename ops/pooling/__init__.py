"""Max, average and adaptive average pooling, on the window engine."""
