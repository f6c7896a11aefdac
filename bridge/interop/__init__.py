"""Running torch on XLA's buffers and stream."""

from bridge.interop.device import card, cublas_version, gpu_bytes, gpu_count, on_gpu, torch_peak_bytes
from bridge.interop.trees import shapes_of
from bridge.interop.writable import WritableArray

__all__ = [
    "WritableArray",
    "card",
    "cublas_version",
    "gpu_bytes",
    "gpu_count",
    "on_gpu",
    "shapes_of",
    "torch_peak_bytes",
]
