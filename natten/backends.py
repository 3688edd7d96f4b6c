"""NATTEN's lists of tile settings for its own kernels. `natten.describe_backend` names the ones used here."""

from typing import Any

from torch import Tensor

__all__ = [
    "get_bwd_configs_for_cutlass_blackwell_fmha",
    "get_bwd_configs_for_cutlass_blackwell_fna",
    "get_bwd_configs_for_cutlass_fmha",
    "get_bwd_configs_for_cutlass_fna",
    "get_bwd_configs_for_cutlass_hopper_fmha",
    "get_bwd_configs_for_cutlass_hopper_fna",
    "get_configs_for_cutlass_blackwell_fmha",
    "get_configs_for_cutlass_blackwell_fna",
    "get_configs_for_cutlass_fmha",
    "get_configs_for_cutlass_fna",
    "get_configs_for_cutlass_hopper_fmha",
    "get_configs_for_cutlass_hopper_fna",
    "get_configs_for_flex_fmha",
    "get_configs_for_flex_fna",
]


def _no_configs(query: Tensor, key: Tensor, value: Tensor, torch_compile: bool = False) -> list[Any]:
    """An empty list: the kernels here choose their own tiles, so there is nothing to tune."""
    return []


get_configs_for_cutlass_fna = get_configs_for_cutlass_fmha = _no_configs
get_configs_for_cutlass_hopper_fna = get_configs_for_cutlass_hopper_fmha = _no_configs
get_configs_for_cutlass_blackwell_fna = get_configs_for_cutlass_blackwell_fmha = _no_configs
get_bwd_configs_for_cutlass_fna = get_bwd_configs_for_cutlass_fmha = _no_configs
get_bwd_configs_for_cutlass_hopper_fna = get_bwd_configs_for_cutlass_hopper_fmha = _no_configs
get_bwd_configs_for_cutlass_blackwell_fna = get_bwd_configs_for_cutlass_blackwell_fmha = _no_configs
get_configs_for_flex_fna = get_configs_for_flex_fmha = _no_configs
