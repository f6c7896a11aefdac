"""An array that the host can overwrite while the device is busy.

`jax.device_put` waits for the programs that were launched before it, and so does the launch that reads its result.
"""

import jax
import numpy as np
import torch

from bridge.interop.dlpack import as_tensor


class WritableArray:
    def __init__(self, first: np.ndarray, device: jax.Device) -> None:
        self.array = jax.device_put(first, device, may_alias=False).block_until_ready()  # Never to be donated.
        self._tensor = as_tensor(self.array)
        self._stream = torch.cuda.Stream(self._tensor.device) if self._tensor.is_cuda else None

    def write(self, values: np.ndarray) -> None:
        """Returns once `array` holds them. Every program that was launched with `array` must have finished."""
        # Without its own device, torch would end by restoring a stream of GPU 0, and take memory there for a context.
        with torch.cuda.device_of(self._tensor), torch.cuda.stream(self._stream):
            self._tensor.copy_(torch.from_numpy(values))
