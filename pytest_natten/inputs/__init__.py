"""Samples, and the variations of them that the checks meet."""
