"""Compiles a long grammar in a process of its own first.

`llguidance` has no limit on a chain of references, nor on the memory of a regex. One such grammar would end a server.
This file is also the program that the process runs.
"""

import os
import resource
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

_SAFE_LENGTH = 1500  # Characters: too few for a chain that overflows a thread's stack.
_SECONDS = 2  # Of the processor, so that a busy machine refuses no more than an idle one.
_MEMORY_BYTES = 2 << 30
_STACK_BYTES = 1 << 20  # Less than any thread has that will use the grammar.


def error_of(source: str) -> str | None:
    if len(source) <= _SAFE_LENGTH:
        return None

    command = [sys.executable, "-P", __file__]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "RUST_BACKTRACE": "0"}
    trial = subprocess.run(command, input=source.encode(), capture_output=True, env=environment)
    if trial.returncode < 0:
        return f"it is nested too deeply, or takes more than {_SECONDS} s or {_MEMORY_BYTES >> 30} GiB to compile"
    if trial.returncode:
        return f"the process that checks it has failed: {trial.stderr.decode(errors='replace')[-200:]}"
    return trial.stdout.decode() or None


def _main() -> None:
    from llguidance import LLMatcher

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (_SECONDS, _SECONDS))
    resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)

    source = sys.stdin.buffer.read().decode()
    with ThreadPoolExecutor(1) as thread:
        sys.stdout.buffer.write(thread.submit(LLMatcher.validate_grammar, source).result().encode())


if __name__ == "__main__":
    _main()
