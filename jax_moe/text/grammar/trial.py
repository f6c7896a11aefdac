"""Translates and compiles every grammar in a process of its own first, under limits on time and memory.

`llguidance` has no such limits, and a grammar of a hundred characters can make it take all of both. A helper process
loads the vocabulary once, and forks a child for each trial, which costs milliseconds. This module is also its program.
"""

import json
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple

from jax_moe.sampling_params import StructuredOutputsParams
from jax_moe.text.grammar import lark
from jax_moe.textfile import JsonObject

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_SECONDS = 2  # Of the processor, so that a busy machine refuses no more than an idle one.
_MEMORY_BYTES = 2 << 30
_STACK_BYTES = 1 << 20  # Less than any thread has that will use the grammar.
_MAX_ITEMS_IN_ROW = 10_000  # The library's default is too few for an object with 500 optional properties.
_OVER_THE_LIMITS = f"it is nested too deeply, or takes more than {_SECONDS} s or {_MEMORY_BYTES >> 30} GiB to compile"


class Vocabulary(NamedTuple):
    tokenizer_json: str
    size: int
    stop_ids: list[int]

    def load(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        return LLTokenizer(*self)


def compile_lark(vocabulary: "LLTokenizer", source: str) -> "LLMatcher":
    """Return a matcher at the grammar's start, or raise `ValueError` with the library's message."""
    from llguidance import LLMatcher, LLParserLimits

    limits = LLParserLimits(max_items_in_row=_MAX_ITEMS_IN_ROW, verbose_errors=False)
    compiled = LLMatcher(vocabulary, source, log_level=0, limits=limits)
    compiled.compute_bitmask()  # This shows a grammar that nothing matches.
    if compiled.is_error():
        raise ValueError(compiled.get_error())
    return compiled


class Trials:
    """The connection to the helper process, which ends when this object or its process does. It is thread-safe."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._lock = threading.Lock()
        self._start_helper()

    def safe_source(self, structured: StructuredOutputsParams) -> str:
        """Return the grammar in Lark if it compiles within the limits, and raise `ValueError` if it does not."""
        ours, theirs = socket.socketpair()
        with ours, ours.makefile("rb") as answers:
            with theirs, self._lock:
                if self._helper.poll() is not None:
                    self._start_helper()
                socket.send_fds(self._control, [b"."], [theirs.fileno()])

            if not answers.readline():
                raise RuntimeError("the process that checks grammars has failed")
            ours.sendall(json.dumps(vars(structured)).encode() + b"\n")
            answer = answers.readline()

        verdict = json.loads(answer) if answer.endswith(b"\n") else {"error": _OVER_THE_LIMITS}
        if "error" in verdict:
            raise ValueError(verdict["error"])
        return verdict["source"]

    def _start_helper(self) -> None:
        self._control, theirs = socket.socketpair()
        with theirs:
            self._helper = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "RUST_BACKTRACE": "0"},
                start_new_session=True,  # Ctrl-C is for the program, which may go on.
            )
        weakref.finalize(self, _stop_helper, self._helper, self._control)
        assert self._helper.stdin
        with self._helper.stdin as pipe:
            pipe.write(json.dumps(self._vocabulary).encode())


def _stop_helper(helper: subprocess.Popen[bytes], control: socket.socket) -> None:
    control.close()
    helper.kill()
    helper.wait()


def _fork_trials(control: socket.socket) -> None:
    """Fork a child for each connection that arrives, until the program closes `control`."""
    vocabulary = Vocabulary(*json.load(sys.stdin)).load()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The system then reaps the children.

    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection:
            if os.fork() == 0:
                try:
                    control.close()
                    _run_trial(connection, vocabulary)
                finally:
                    os._exit(0)


def _run_trial(connection: socket.socket, vocabulary: "LLTokenizer") -> None:
    """Send an empty line to show that the trial has begun, and then its verdict, unless a limit ends the process."""
    # What the library prints as it dies does not belong in the program's log.
    os.dup2(sys.stdout.fileno(), sys.stderr.fileno())
    for limit, value in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_AS, _MEMORY_BYTES)):
        _, inherited = resource.getrlimit(limit)
        resource.setrlimit(limit, (value if inherited == resource.RLIM_INFINITY else min(value, inherited), inherited))
    signal.setitimer(signal.ITIMER_PROF, _SECONDS)
    threading.stack_size(_STACK_BYTES)

    connection.sendall(b"\n")
    structured = StructuredOutputsParams(**json.loads(connection.makefile("rb").readline()))
    verdict = ThreadPoolExecutor(1).submit(_verdict, structured, vocabulary).result()
    connection.sendall(json.dumps(verdict).encode() + b"\n")


def _verdict(structured: StructuredOutputsParams, vocabulary: "LLTokenizer", loosens: bool = False) -> JsonObject:
    try:
        source = lark.source(structured, loosens)
        compile_lark(vocabulary, source)
    except ValueError as error:
        if structured._composed and not loosens:  # Only such a grammar can have lenient subgrammars.
            return _verdict(structured, vocabulary, loosens=True)
        return {"error": str(error)}
    return {"source": source}


if __name__ == "__main__":
    _fork_trials(socket.socket(fileno=int(sys.argv[1])))
