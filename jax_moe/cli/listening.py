"""The flags and the socket with which `serve` and `tinker` listen."""

import argparse
import socket

_LAST_PORT = 65535


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    parser.add_argument("--port", type=int, default=8000, help="default: %(default)s; 0 takes a free one")


def check_flags(args: argparse.Namespace) -> None:
    if not 0 <= args.port <= _LAST_PORT:
        raise ValueError(f"--port must be from 0 to {_LAST_PORT}")


def bind(args: argparse.Namespace) -> socket.socket:
    """Bind before the model loads, so that a port in use is reported at once. The socket does not listen yet."""
    try:
        family, kind, _, _, address = min(socket.getaddrinfo(args.host, args.port, type=socket.SOCK_STREAM))
        listener = socket.socket(family, kind)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise OSError(f"cannot listen on {args.host}, port {args.port}: {error}") from None
    return listener
