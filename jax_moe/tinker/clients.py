"""The server's sessions, training runs and sampling clients, which any thread may look up by their ids."""

import secrets
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from jax_moe.tinker.checkpoints import NotFoundError
from jax_moe.tinker.runs import Run
from jax_moe.tinker.sizes import AdapterShape
from jax_moe.tinker.weights import SamplerWeights


@dataclass
class Session:
    """What one of the SDK's `ServiceClient`s has made."""

    last_heard: float = field(default_factory=time.monotonic)
    runs: list[Run] = field(default_factory=list)
    unnamed_weights: list[SamplerWeights] = field(default_factory=list)


class SamplingClient(NamedTuple):
    source: SamplerWeights | Run  # An inflight client follows its run.
    model_path: str | None = None


class Clients:
    def __init__(self) -> None:
        self.sessions: dict[str, Session] = {}
        self._runs: dict[str, Run] = {}
        self._sampling_clients: dict[str, SamplingClient] = {}

    def add_session(self) -> str:
        session_id = secrets.token_hex(8)
        self.sessions[session_id] = Session()
        return session_id

    def add_run(self, run: Run, session_id: str) -> None:
        self.session(session_id).runs.append(run)
        self._runs[run.info.id] = run

    def add_sampling_client(self, client: SamplingClient) -> str:
        client_id = secrets.token_hex(8)
        self._sampling_clients[client_id] = client
        return client_id

    def session(self, session_id: str) -> Session:
        """Return a session, and note that its process is still alive."""
        if session := self.sessions.get(session_id):
            session.last_heard = time.monotonic()
            return session
        raise NotFoundError("the session has ended, or the server has restarted: make a new ServiceClient")

    def run(self, model_id: str) -> Run:
        if run := self._runs.get(model_id):
            return run
        raise NotFoundError(f"there is no training client {model_id!r:.80}: after a restart, resume from a saved state")

    def sampling_client(self, client_id: str | None) -> SamplingClient:
        if client := self._sampling_clients.get(client_id or ""):
            return client
        raise NotFoundError(f"there is no sampling client {client_id!r:.80}: after a restart, make a new one")

    def open_shapes(self) -> list[AdapterShape]:
        """Return the adapter's shape of each run that still holds device memory."""
        return [run.info.shape for run in self._runs.values() if run.is_open]

    def close_silent_runs(self, seconds: float) -> None:
        """Close the runs of sessions that have been silent for this long. Only the worker's thread may call this."""
        for session in list(self.sessions.values()):
            if time.monotonic() - session.last_heard > seconds:
                for run in session.runs:
                    run.close(f"its process was silent for over {seconds} seconds")
