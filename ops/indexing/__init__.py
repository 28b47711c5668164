"""Gathers, scatters, advanced indexing and embeddings, on the indirect engine."""
