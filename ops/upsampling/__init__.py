"""Nearest and linear resizing in 1 to 3 dimensions, on the window engine."""
