"""Losses, which build on softmax."""
