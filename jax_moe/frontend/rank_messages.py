"""The messages between the `Controller` and each rank's `Worker`."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from jax_moe.engine.messages import Balance, NewRequest, ServedAdapter, Status, Update
from jax_moe.engine.workload import Workload
from jax_moe.sampling_params import SamplingParams


class Added(Struct):
    """New completions of one prompt. They share one copy of it, on the wire and in the engine."""

    prompt: Sequence[int]
    params: SamplingParams
    adapter: bytes | None  # The key under which it was loaded.
    cache_salt: bytes | None  # A `str` on the wire could not hold a lone surrogate.
    bad_words: tuple[Sequence[int], ...]
    seeds: dict[int, int]  # By request id.

    def requests(self, adapter: ServedAdapter | None) -> list[NewRequest]:
        bad_words = tuple(map(tuple, self.bad_words))
        salt = None if self.cache_salt is None else self.cache_salt.decode(errors="surrogatepass")
        return [
            NewRequest(request_id, self.prompt, self.params, seed, adapter, salt, bad_words)
            for request_id, seed in self.seeds.items()
        ]


class Commands(Struct, tag=True, omit_defaults=True):
    """What a rank is to do next. All ranks of a group get equally many of these messages."""

    added: list[Added] = []
    aborted: list[int] = []
    unloaded: list[bytes] = []  # Adapters that no later request will name.

    # Only an idle rank gets these, and never together with the fields above.
    compile_for: Workload | None = None
    shows_progress: bool = False
    shutdown: bool = False

    def add(self, new: NewRequest) -> None:
        adapter = new.adapter.key if new.adapter else None
        salt = None if new.cache_salt is None else new.cache_salt.encode(errors="surrogatepass")
        added = Added(new.prompt, new.params, adapter, salt, tuple(new.bad_words), {})
        if self.added and _differ_only_in_seeds(self.added[-1], added):
            added = self.added[-1]
        else:
            self.added.append(added)
        added.seeds[new.request_id] = new.seed


def _differ_only_in_seeds(one: Added, other: Added) -> bool:
    if one.prompt is not other.prompt or one.params is not other.params:
        return False
    return (one.adapter, one.cache_salt, one.bad_words) == (other.adapter, other.cache_salt, other.bad_words)


class LoadAdapter(Struct, tag=True):
    """Asks a rank to read an adapter, on a thread beside its steps. It answers with `AdapterLoaded`."""

    key: bytes
    path: str


class AdapterLoaded(Struct, tag=True):
    key: bytes
    error: str | None = None
    is_missing: bool = False  # Whether the error is that no adapter lies at the path.


class RankStatus(NamedTuple):
    engine: Status = Status()
    balance: Balance = Balance()
    device_bytes: int = 0
    failure: str | None = None  # Why a step failed, until a later one has succeeded.


class Report(Struct, tag=True):
    status: RankStatus
    updates: list[Update]
    idle_after: int | None  # If the rank's group has run out of work: how many `Commands` it has had.


ToRank = Commands | LoadAdapter
FromRank = Report | AdapterLoaded
