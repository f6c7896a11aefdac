"""The front end's program, which imports neither JAX nor torch. `jax_moe.server.process` starts it.

Its arguments are the descriptors of the listening socket, and of a connection to each rank.
"""

import asyncio
import gc
import logging
import signal
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress

from jax_moe.frontend.link import Link
from jax_moe.server import app
from jax_moe.server.engines import Engines
from jax_moe.server.errors import ApiError
from jax_moe.server.process import Setup
from jax_moe.server.service import Service

logger = logging.getLogger("jax_moe.server")

_PARTING_SECONDS = 3  # Once an engine is lost, for clients to read their errors.
# The event loop gives up the GIL at each write. While a thread reads a large request, Python's usual 5 ms would be
# added to every chunk of every stream.
_SWITCH_SECONDS = 0.0003
# At Python's usual 700, the collector searches open streams, and a large body as it is parsed, again and again.
_OBJECTS_BETWEEN_COLLECTIONS = 10_000


async def _serve(setup: Setup, listener: socket.socket, connections: Sequence[socket.socket]) -> None:
    stop = app.stop_on(signal.SIGTERM)

    async with Engines.connected(setup.info, connections) as engines:
        service = Service(engines, setup.options)  # This and the grammars take seconds, while the engines compile.
        with suppress(ValueError):  # Then a request that needs a grammar gets the error.
            service.grammars.load()
        gc.collect()
        gc.freeze()

        async with app.serving(service, listener):
            engines.lost.add_done_callback(lambda lost: _leave(lost.result(), stop))
            logger.info("Serving %s at %s/v1", setup.options.names[0], app.url_of(listener))
            await stop.wait()
            if not engines.lost.done():
                logger.info("Letting the running requests finish; Ctrl-C ends them")


def _leave(reason: str, stop: asyncio.Event) -> None:
    logger.error("The front end fails its requests and exits, since %s", reason)
    signal.alarm(_PARTING_SECONDS)  # The alarm ends the process, even if a client or a thread is slow.
    stop.set()


def main(descriptors: Sequence[str]) -> int:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("jax_moe").setLevel(logging.INFO)
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)

    listener, *connections = (socket.socket(fileno=int(each)) for each in descriptors)
    try:
        asyncio.run(_serve(Link(connections[0], "rank 0").receive(Setup), listener, connections))
    except ConnectionError:  # The reason has been logged, by `_leave` or else by the engine's process.
        return 1
    except (ValueError, OSError, ApiError) as error:
        logger.error("jax-moe: error: %s", " ".join(str(error).split()))
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
