"""The engine's options that trade accuracy for speed. Results and figures say which of them were on."""

from jax_moe.engine.options import EngineOptions

LOSSY_OPTIONS = ("kv_cache_dtype", "moe_activation_dtype")  # Each is "auto" by default, and lossy as "fp8".


def lossy_settings(options: EngineOptions) -> dict[str, str]:
    """Return the lossy options that are on, each with the value "fp8" however it was spelt."""
    return {name: "fp8" for name in LOSSY_OPTIONS if getattr(options, name).startswith("fp8")}
