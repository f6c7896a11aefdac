"""Settings of the whole process, which a command may change and a library must not."""

import gc
import os
import resource
from contextlib import suppress
from pathlib import Path

_OBJECTS_BETWEEN_COLLECTIONS = 1_000_000
_USUAL_THRESHOLDS = gc.get_threshold()


def expects_gpu() -> bool:
    """Tell whether JAX will use a GPU. This does not start JAX's backend, which would take the GPU's memory."""
    import jax

    from bridge.interop import gpu_count

    return jax.config.values["jax_platforms"] != "cpu" and gpu_count() > 0


def keep_compiled_code() -> None:
    """Turn on JAX's persistent cache for GPUs, unless the user has set it up."""
    import jax

    if jax.config.values["jax_compilation_cache_dir"] is not None or not expects_gpu():
        return

    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    jax.config.update("jax_compilation_cache_dir", str(cache_home / "jax-moe"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # A kept program is still traced, and noting where each of its operations came from is a sixth of that.
    jax.config.update("jax_traceback_in_locations_limit", 0)


def collect_seldom() -> None:
    """Collect garbage seldom until `freeze_heap`. Python would search the millions of new objects again and again."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)


def freeze_heap() -> None:
    """Exempt the existing objects from collection, which would stall every request for a quarter of a second."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(*_USUAL_THRESHOLDS)


def allow_many_connections() -> None:
    """Raise the limit on open files, since the usual 1024 is less than a full queue of requests."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
