"""The kinds of GPU that the kernels tell apart."""

import enum

from bridge.interop.device import Card


class GpuFamily(enum.Enum):
    """Each has its own layout of MXFP4 weights, and its own options for `matmul_ogs`."""

    AMPERE = enum.auto()  # Compute capability 8.x, so Ada too.
    HOPPER = enum.auto()  # 9.0.
    BLACKWELL = enum.auto()  # 10.0 and later.


def family_of(card: Card) -> GpuFamily:
    major, minor = card.capability
    if major >= 10:
        return GpuFamily.BLACKWELL
    if major == 9:
        return GpuFamily.HOPPER
    if major == 8:
        return GpuFamily.AMPERE
    raise ValueError(
        f"the {card.name} (compute capability {major}.{minor}) is not supported: the GPU kernels need "
        "Ampere (8.0) or newer. The torch backend, in float32, runs on it slowly"
    )
