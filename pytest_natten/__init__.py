"""Checks, gates and meters for PyTorch custom ops."""
