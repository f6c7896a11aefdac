"""Picks the kernel that computes the experts."""

import functools
import logging
from typing import TYPE_CHECKING

from bridge.interop.device import card, torch_device
from bridge.kernels.family import GpuFamily, family_of
from bridge.kernels.install import check_triton_kernels
from bridge.kernels.reference.kernel import ReferenceKernel
from bridge.spec import Kernel

if TYPE_CHECKING:
    from bridge.kernels.ogs import OgsKernel

logger = logging.getLogger(__name__)


@functools.cache
def resolve_backend(backend: str) -> str:
    """The name of the backend that will run. Raises if it cannot: there is no falling back."""
    if backend not in ("auto", "ogs", "torch"):
        raise ValueError(f"unknown backend {backend!r}: choose auto, ogs or torch")

    device = torch_device()
    if backend == "auto":
        backend = "ogs" if device.type == "cuda" else "torch"
        logger.info("The experts run on the %s backend (%s)", backend, device)

    if backend == "ogs":
        if device.type != "cuda":
            raise ValueError("the ogs backend needs an NVIDIA GPU, and JAX is running on the CPU")
        ogs()
    return backend


def check_activation_dtype(activation_dtype: str, backend: str, batch_invariant: bool) -> None:
    """Raise if a backend that `resolve_backend` has named cannot multiply activations of this dtype here."""
    if activation_dtype == "auto":
        return
    if activation_dtype != "fp8":
        raise ValueError(f"unknown moe_activation_dtype {activation_dtype!r}: choose auto or fp8")

    if batch_invariant:
        raise ValueError('moe_activation_dtype="fp8" cannot go with batch_invariant, since only large steps use FP8')
    if backend != "ogs":
        raise ValueError(f'moe_activation_dtype="fp8" needs the ogs backend on a Hopper GPU, not the {backend} backend')
    if (family := ogs().family) is not GpuFamily.HOPPER:
        raise ValueError(f'moe_activation_dtype="fp8" needs a Hopper GPU, such as an H100, not {family.name.title()}')


def kernel(backend: str) -> Kernel:
    """The kernel of a backend that `resolve_backend` has named."""
    return ogs() if backend == "ogs" else reference()


@functools.cache
def reference() -> ReferenceKernel:
    return ReferenceKernel()


@functools.cache
def ogs() -> "OgsKernel":
    """The kernel for this GPU. Raises if the card is too old, or `triton_kernels` is not the right one."""
    family = family_of(card())
    check_triton_kernels()

    # Imported late, because most machines without a GPU have no Triton.
    from bridge.kernels.ogs import OgsKernel

    return OgsKernel(family)
