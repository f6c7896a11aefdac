"""NVIDIA's management library, on a machine that the test describes."""

import pynvml


def fake_nvml(monkeypatch, driver="580.65.06", links=()):
    """`driver` is its version, or the error that it gives. A GPU's UUID is one letter, so a link is two."""

    def start():
        if isinstance(driver, Exception):
            raise driver

    def status(first, second, kind):
        is_linked = kind == pynvml.NVML_P2P_CAPS_INDEX_NVLINK and {first, second} in map(set, links)
        return pynvml.NVML_P2P_STATUS_OK if is_linked else pynvml.NVML_P2P_STATUS_NOT_SUPPORTED

    monkeypatch.setattr(pynvml, "nvmlInit", start)
    monkeypatch.setattr(pynvml, "nvmlShutdown", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlSystemGetDriverVersion", lambda: driver)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", lambda uuid: uuid)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetP2PStatus", status)
