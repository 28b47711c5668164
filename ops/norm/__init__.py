"""The norms' planners."""
