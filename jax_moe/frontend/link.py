"""Whole messages between two processes of one job, as MessagePack. Only data is read from them, never code."""

import asyncio
import functools
import io
import os
import socket
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

_LENGTH_BYTES = 8  # Each message begins with its length.


def encode(message: object) -> bytes:
    return msgspec.msgpack.encode(message, enc_hook=_as_bytes)


def decode(data: bytes | bytearray, kind: Any) -> Any:
    """Decode a message of the type `kind`, which may be a union of several records."""
    return _decoder(kind).decode(data)


@functools.cache
def _decoder(kind: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(kind, dec_hook=_from_bytes)


def _as_bytes(value: object) -> bytes:
    if isinstance(value, Path):
        return os.fsencode(value)
    if not isinstance(value, np.ndarray):
        raise TypeError(f"a message cannot hold a {type(value).__name__}")
    file = io.BytesIO()
    np.save(file, value, allow_pickle=False)
    return file.getvalue()


def _from_bytes(kind: type, data: bytes) -> Path | np.ndarray:
    return Path(os.fsdecode(data)) if kind is Path else np.load(io.BytesIO(data), allow_pickle=False)


def _framed(message: object) -> bytes:
    data = encode(message)
    return len(data).to_bytes(_LENGTH_BYTES) + data


class Link:
    """One end of a connection. Any thread may send while one receives. A lost peer raises `ConnectionError`."""

    def __init__(self, connection: socket.socket, peer: str) -> None:
        self._connection = connection
        self._stopped = f"{peer} has stopped"
        self._unsent = bytearray()
        self._sending = threading.Lock()

    def fileno(self) -> int:
        return self._connection.fileno()

    def send(self, message: object, waits: bool = True) -> None:
        """Send a message. Without `waits`, whatever the connection has no room for is left for `flush`."""
        with self._sending:
            self._unsent += _framed(message)
        self.flush(waits)

    def flush(self, waits: bool) -> None:
        with self._sending:
            try:
                while self._unsent:
                    del self._unsent[: self._connection.send(self._unsent, 0 if waits else socket.MSG_DONTWAIT)]
            except BlockingIOError:
                pass
            except OSError:
                raise ConnectionError(self._stopped) from None

    def receive(self, kind: Any) -> Any:
        return decode(self._read(int.from_bytes(self._read(_LENGTH_BYTES))), kind)

    def close(self) -> None:
        with suppress(OSError):  # While a thread waits to receive, closing alone would not tell the other end.
            self._connection.shutdown(socket.SHUT_RDWR)
        self._connection.close()

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        with suppress(OSError):
            while rest and (count := self._connection.recv_into(rest, flags=socket.MSG_WAITALL)):
                rest = rest[count:]
        if rest:
            raise ConnectionError(self._stopped)
        return data


class AsyncLink:
    """A `Link` for an event loop. Sending never waits, so a peer that is stuck holds up nothing else."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, peer: str) -> None:
        self._reader = reader
        self._writer = writer
        self._stopped = f"{peer} has stopped"

    @classmethod
    async def open(cls, connection: socket.socket, peer: str) -> "AsyncLink":
        return cls(*await asyncio.open_connection(sock=connection), peer)

    def send(self, message: object) -> None:
        """Queue a message. If the peer has gone, `receive` raises the error."""
        if not self._writer.is_closing():
            self._writer.write(_framed(message))

    async def receive(self, kind: Any) -> Any:
        try:
            size = int.from_bytes(await self._reader.readexactly(_LENGTH_BYTES))
            return decode(await self._reader.readexactly(size), kind)
        except (asyncio.IncompleteReadError, OSError):
            raise ConnectionError(self._stopped) from None

    async def close(self) -> None:
        self._writer.close()
        with suppress(OSError):
            await self._writer.wait_closed()
