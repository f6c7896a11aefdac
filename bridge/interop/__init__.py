"""Running torch on XLA's buffers and stream."""

from bridge.interop.custom_call import shapes_of
from bridge.interop.device import card, cublas_version, gpu_count, on_gpu, torch_peak_bytes

__all__ = ["card", "cublas_version", "gpu_count", "on_gpu", "shapes_of", "torch_peak_bytes"]
