"""Sending arrays to the device without moving its free memory, from which a step's temporaries get their address."""

from collections import deque

import jax
import numpy as np


class Uploader:
    """Its arrays have one shape, and each takes the place of one that the device has read.

    They are not in pinned host memory, where the host could write the next before the device has read the last.
    """

    def __init__(self, first: np.ndarray, device: jax.Device) -> None:
        self._device = device
        self._arrays = deque(jax.device_put(first, device, may_alias=False) for _ in range(2))

    def upload(self, values: np.ndarray) -> jax.Array:
        """The host must not change `values` afterwards."""
        self._arrays.popleft().delete()
        self._arrays.append(jax.device_put(values, self._device))
        return self._arrays[-1]
