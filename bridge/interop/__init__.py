"""Running torch on XLA's buffers and stream."""

from bridge.interop.device import card, cublas_version, gpu_bytes, gpu_count, on_gpu, torch_peak_bytes
from bridge.interop.trees import shapes_of

__all__ = ["card", "cublas_version", "gpu_bytes", "gpu_count", "on_gpu", "shapes_of", "torch_peak_bytes"]
