"""What NVIDIA's management library says about this host. It answers even where CUDA fails."""

import itertools
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import pynvml


def driver_version() -> str | None:
    """Such as "580.65.06", or None if there is no NVIDIA driver. Raises `OSError` for one that does not answer."""
    try:
        with _session():
            return pynvml.nvmlSystemGetDriverVersion()
    except pynvml.NVMLError as error:
        if error.value in (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED):
            return None
        raise OSError(f"the NVIDIA driver does not answer ({error})") from error


def have_nvlink(uuids: Collection[str]) -> bool | None:
    """Whether every two of these GPUs have NVLink between them, or None if the driver does not tell."""
    distinct = sorted(set(uuids))
    if len(distinct) < 2:
        return True

    try:
        with _session():
            cards = [pynvml.nvmlDeviceGetHandleByUUID(uuid) for uuid in distinct]
            statuses = [
                pynvml.nvmlDeviceGetP2PStatus(first, second, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
                for first, second in itertools.combinations(cards, 2)
            ]
    except pynvml.NVMLError:  # A container may hide the other ranks' GPUs, or the library itself.
        return None
    return all(status == pynvml.NVML_P2P_STATUS_OK for status in statuses)


@contextmanager
def _session() -> Iterator[None]:
    pynvml.nvmlInit()
    try:
        yield
    finally:
        pynvml.nvmlShutdown()
