"""Runs checks on an op, in isolation. Knows nothing of pytest."""
