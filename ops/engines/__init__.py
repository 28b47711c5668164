"""Kernel machinery that several families of ops share. Nothing here registers an op."""
