"""The host memory that open requests hold, from the first byte of a body to the last of its reply.

The sizes are estimates for CPython's objects. Only the event loop may change an account.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from jax_moe.engine.messages import Update
from jax_moe.server.errors import ApiError

BYTES_PER_PROMPT_TOKEN = 48
BYTES_PER_COMPLETION = 4096  # Its objects in the server and in the engine, before it has any token.
BYTES_PER_UPDATE = 640  # While it waits to be read.
_BYTES_PER_NEW_TOKEN = 128  # With its position and its text.
_BYTES_PER_LOGPROB = 256


def logprob_bytes(positions: int, top_logprobs: int) -> int:
    """Return the size of these positions' logprobs. Each has a dict, its own token's logprob, and the top ones."""
    return positions * (2 + top_logprobs) * _BYTES_PER_LOGPROB


def reply_bytes(update: Update, top_logprobs: int) -> int:
    """Return what the update's new tokens add to their completion."""
    return len(update.token_ids) * _BYTES_PER_NEW_TOKEN + logprob_bytes(len(update.logprobs), top_logprobs)


class MemoryBudget:
    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.bytes = 0

    @contextmanager
    def account(self) -> Iterator["Account"]:
        account = Account(self)
        try:
            yield account
        finally:
            account.release(account.bytes)


class Account:
    """One request's share. A charge that does not fit raises a 429, or a 400 if it would not fit an idle server."""

    def __init__(self, budget: MemoryBudget) -> None:
        self.bytes = 0
        self._budget = budget

    def charge_input(self, size: int) -> None:
        """Charge for new work. It may fill only half of the budget, so that it crowds out no reply that has begun."""
        self._charge(size, fits=self._budget.bytes + size <= self._budget.max_bytes // 2)

    def charge_reply(self, size: int) -> None:
        """Charge for a reply. A request may grow as large as what is still free, so the largest is refused first."""
        self._charge(size, fits=self.bytes + size <= self._budget.max_bytes - self._budget.bytes - size)

    def release(self, size: int) -> None:
        self.bytes -= size
        self._budget.bytes -= size

    def _charge(self, size: int, fits: bool) -> None:
        if fits:
            self.bytes += size
            self._budget.bytes += size
            return

        limit = f"the server's {self._budget.max_bytes} bytes for requests (--request-memory-bytes)"
        if self.bytes + size > self._budget.max_bytes // 2:
            advice = "ask for fewer completions, tokens or logprobs"
            raise ApiError(f"the request and its reply need over half of {limit}: {advice}", code="request_too_large")
        raise ApiError(f"{limit} are in use: try again shortly", 429, code="queue_full")
