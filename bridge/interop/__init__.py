"""Running torch on XLA's buffers and stream."""

from bridge.interop.device import (
    card,
    cublas_version,
    gpu_bytes,
    gpu_count,
    on_gpu,
    release_torch_cache,
    torch_peak_bytes,
)
from bridge.interop.trees import shapes_of
from bridge.interop.writable import WritableArray

__all__ = [
    "WritableArray",
    "card",
    "cublas_version",
    "gpu_bytes",
    "gpu_count",
    "on_gpu",
    "release_torch_cache",
    "shapes_of",
    "torch_peak_bytes",
]
