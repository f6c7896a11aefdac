"""Starting the front end in a process of its own, so that HTTP and text never take the GIL from an engine.

Rank 0 starts it, and hands it the listening socket and a connection to every rank. So the front end opens no port of
its own, and it ends whenever rank 0 does. Its program is `jax_moe.server.__main__`.
"""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from jax_moe.engine.intake import EngineInfo
from jax_moe.frontend.link import Link
from jax_moe.server.options import ServerOptions

PEER = "the front end"
_PARTING_SECONDS = 10


class Setup(NamedTuple):
    """Rank 0's first message to the front end. It has the API keys, which a command line would show to everyone."""

    options: ServerOptions
    info: EngineInfo


class FrontEnd(NamedTuple):
    process: subprocess.Popen[bytes]
    link: Link  # For rank 0's own worker, once `Setup` has been sent on it.


@contextmanager
def started(listener: socket.socket, other_ranks: Sequence[socket.socket]) -> Iterator[FrontEnd]:
    """Start the front end, which takes the sockets over. Its process is gone when the block ends."""
    ours, theirs = socket.socketpair()
    with ExitStack() as sockets:
        descriptors = [sockets.enter_context(each).fileno() for each in (listener, theirs, *other_ranks)]
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "jax_moe.server", *map(str, descriptors)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=descriptors,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # Ctrl-C is for rank 0, which passes it on.
        )

    link = Link(ours, PEER)
    try:
        yield FrontEnd(process, link)
    except ConnectionError as error:
        link.close()
        if (status := _exit_status(process)) < 0:
            raise ConnectionError(f"{PEER} was killed by {signal.Signals(-status).name}") from error
        raise
    finally:
        link.close()
        _exit_status(process)


def _exit_status(process: subprocess.Popen[bytes]) -> int:
    with suppress(subprocess.TimeoutExpired):
        process.wait(_PARTING_SECONDS)
    process.kill()
    return process.wait()
