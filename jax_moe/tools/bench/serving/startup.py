"""Times the start of `jax-moe serve`. This needs a process in which JAX has not taken the GPU's memory."""

import subprocess
import sys
import time
from collections.abc import Iterator, Sequence

from jax_moe.tools.bench.rows import ReadyRow

_READY = "Serving "  # The server logs this once it takes requests.


def rows(checkpoint: str, flags: Sequence[str]) -> Iterator[ReadyRow]:
    """Start the server twice. The first start fills the caches of compiled code, unless an earlier run has."""
    for start in ("first", "second"):
        yield ReadyRow(case="ready", start=start, seconds=round(_seconds_until_ready(checkpoint, flags), 1))


def _seconds_until_ready(checkpoint: str, flags: Sequence[str]) -> float:
    command = [sys.executable, "-m", "jax_moe", "serve", f"--model={checkpoint}", "--port=0", *flags]
    last_line = ""

    start = time.perf_counter()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, errors="replace") as server:
        try:
            for last_line in server.stderr or ():
                sys.stderr.write(last_line)
                if _READY in last_line:
                    return time.perf_counter() - start
        finally:
            server.kill()
    raise RuntimeError(f"the server ended before it was ready: {last_line}")
