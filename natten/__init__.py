"""Neighborhood attention for PyTorch, with the API of every NATTEN generation."""

from natten._arguments import for_rank
from natten._backends import describe_backend
from natten._dense import merge_attentions
from natten._neighborhood import neighborhood_attention

__version__ = "0.21.7"

# From a checkout that is not installed, `pytest -p natten` imports this package instead of the entry point.
pytest_plugins = ["pytest_natten.plugin"]

na1d = for_rank(1, "natten.na1d", neighborhood_attention)
na2d = for_rank(2, "natten.na2d", neighborhood_attention)
na3d = for_rank(3, "natten.na3d", neighborhood_attention)

__all__ = ["describe_backend", "merge_attentions", "na1d", "na2d", "na3d"]
