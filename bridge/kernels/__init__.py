"""What computes the experts: `matmul_ogs` and Triton on a GPU, plain PyTorch anywhere."""

from bridge.kernels.select import check_activation_dtype, resolve_backend
from bridge.kernels.tuning import most_small_batch_pairs

__all__ = ["check_activation_dtype", "most_small_batch_pairs", "resolve_backend"]
