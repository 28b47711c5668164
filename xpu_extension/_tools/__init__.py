"""Measuring and inspecting."""
