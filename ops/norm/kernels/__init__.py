"""The norms' kernels."""
