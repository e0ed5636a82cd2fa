"""Evaluate candidate averages with the user's own metric, and keep the best. Start at `steps.py`."""
