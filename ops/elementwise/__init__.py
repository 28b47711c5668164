"""Ops with one result for each element."""
