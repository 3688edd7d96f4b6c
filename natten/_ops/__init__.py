"""The ops in `torch.ops.natten`. Importing this registers them."""

from natten._ops.fused import BACKWARD, FORWARD
from natten._ops.unfused import BIAS_GRADIENT, SCATTER, SCORES, WEIGHTED_SUM

ALL = (*FORWARD.values(), *BACKWARD.values(), SCORES, WEIGHTED_SUM, SCATTER, BIAS_GRADIENT)

__all__ = ["ALL", "FORWARD", "SCORES", "WEIGHTED_SUM"]
