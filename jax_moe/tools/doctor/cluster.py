"""Checks the ranks of a real job. Every rank runs each check, and all get the worst finding."""

import dataclasses
import platform
from collections.abc import Iterator, Sequence

from jax.sharding import Mesh

from bridge.exchange import Exchange, choose_exchange, deepep, group, meshes
from bridge.interop import on_gpu
from bridge.tools.exchange_probe import ExchangeProbe
from jax_moe.checkpoint import loading
from jax_moe.checkpoint.reader import Checkpoint
from jax_moe.config import ModelConfig
from jax_moe.distributed.ranks import group_of, ranks_of
from jax_moe.tools.bench import exchange as exchange_timing
from jax_moe.tools.doctor import exchange_values, machine
from jax_moe.tools.doctor.findings import NOT_NEEDED, CheckWarning, Finding, finding
from jax_moe.tools.weights import seeded
from jax_moe.validation import ceil_div

_PACKAGES = ("jax-moe", "jax", "jaxlib", "flax", "torch", "triton", "triton_kernels", "deep_ep")
_VERDICTS = ("ok", "warning", "FAILED")
_TIMED_TOKENS = (32, 1024)  # On each rank: a step of decodes, and one with prompts.
_MOST_RANKS_NAMED = 8
_NO_EXCHANGE = "not needed: in a group of one rank, no token travels"


def examine(mesh: Mesh, source: str | None, dtype: str, exchange: str) -> Iterator[Finding]:
    ranks = ranks_of(mesh)

    def on_all_ranks(own: Finding) -> Finding:
        return worst([Finding(*each) for each in ranks.all_gather(own)])

    yield from map(on_all_ranks, machine.examine(source, dtype, meshes.group_size(mesh)))

    if mesh.size == 1:
        return

    job = _Job(mesh, source, dtype, exchange)
    checks = {"layout": job.layout, "cards": cards, "same versions": job.same_versions, "NVLink": job.nvlink}
    for name, check in checks.items():
        yield on_all_ranks(finding(name, check))
    if meshes.group_size(mesh) == 1:
        yield Finding("exchange", "ok", _NO_EXCHANGE)
        return

    # Each of these needs the one before.
    checks = {"exchange": job.connect, "eager values": job.eager, "graph values": job.graph, "speed": job.speed}
    for name, check in checks.items():
        found = on_all_ranks(finding(name, check))
        yield found
        if found.verdict == "FAILED":
            return


def worst(findings: Sequence[Finding]) -> Finding:
    """Return the worst of the ranks' findings for one check. Unless all fared alike, it names the ranks at fault."""
    found = max(findings, key=lambda each: _VERDICTS.index(each.verdict))
    ranks = [rank for rank, each in enumerate(findings) if each.verdict == found.verdict]
    return found if len(ranks) == len(findings) else found._replace(text=f"{_named(ranks)}: {found.text}")


def _named(ranks: Sequence[int]) -> str:
    numbers = ", ".join(map(str, ranks[:_MOST_RANKS_NAMED]))
    if len(ranks) > _MOST_RANKS_NAMED:
        numbers += f" and {len(ranks) - _MOST_RANKS_NAMED} more"
    return f"rank {numbers}" if len(ranks) == 1 else f"ranks {numbers}"


def cards() -> str:
    uuids = group.world().cards
    if not any(uuids):
        return NOT_NEEDED
    if on_cpus := [rank for rank, uuid in enumerate(uuids) if not uuid]:
        raise ValueError(f"there is no GPU for {_named(on_cpus)}: run jax-moe doctor there, without the other ranks")
    if sharers := [rank for rank, uuid in enumerate(uuids) if uuids.count(uuid) > 1]:
        raise ValueError(
            f"{_named(sharers)} share GPUs, and so take turns: start no more ranks on a host than it has GPUs, and "
            "let CUDA_VISIBLE_DEVICES show each rank either all of them or its own"
        )
    return f"each of the {len(uuids)} ranks has its own"


class _Job:
    def __init__(self, mesh: Mesh, source: str | None, dtype: str, exchange: str) -> None:
        self._mesh = mesh
        self._source = source
        self._dtype = loading.compute_dtype(dtype)
        self._exchange_name = exchange
        self._ranks = ranks_of(mesh)
        self._group = group_of(mesh)
        self._config = seeded.config("120b")

    def layout(self) -> str:
        world = group.world()
        size = self._group.size
        found = f"ranks: {self._ranks.size}, hosts: {len(set(world.hosts))}, ranks in a group: {size}"
        if world.spans_hosts(size):
            raise CheckWarning(
                f"{found}. A group spans hosts, which is slow: number each host's ranks consecutively, and set "
                "--expert-parallel-size to that many"
            )
        return found

    def same_versions(self) -> str:
        own = {"Python": platform.python_version()} | {name: machine.installed(name) for name in _PACKAGES}
        first = self._ranks.all_gather(own)[0]
        for name, version in own.items():
            if version != first[name]:
                raise ValueError(
                    f"{name} is {version or 'missing'}, and {first[name] or 'missing'} on rank 0: "
                    "install the same on every host"
                )
        return "on every rank"

    def nvlink(self) -> str:
        """Judge the links as `exchange="auto"` does."""
        if not on_gpu():
            return NOT_NEEDED
        if self._group.size == 1:
            return _NO_EXCHANGE

        has_nvlink = group.of_size(self._group.size).has_nvlink
        if has_nvlink is None:
            raise CheckWarning(
                "the driver does not tell: look at nvidia-smi topo -m, and let each rank see its group's GPUs"
            )
        if not has_nvlink:
            raise CheckWarning(
                "some GPUs of a group have none between them, so DeepEP cannot run: use --expert-parallel-size 1 if "
                "the model fits one GPU, or else groups of the GPUs that are linked"
            )
        return "between every two of a group's GPUs on a host"

    def connect(self) -> str:
        with self._ranks.synchronized():
            self._config = self._model_config()
        name = "DeepEP" if isinstance(self._exchange(), deepep.DeepEP) else "all_to_all"
        return f"{name}, for {self._experts} experts on each rank and a hidden size of {self._config.hidden_size}"

    def eager(self) -> str:
        return f"{self._probe(capture=False).rows} rows of each rank equal NumPy's"

    def graph(self) -> str:
        if not on_gpu():
            return NOT_NEEDED
        if not self._exchange().capturable:
            raise CheckWarning(
                "no graph can hold this exchange, so decoding is slow: see the layout and the cards above"
            )

        outcome = self._probe(capture=True)
        if not outcome.is_replayed:
            raise ValueError("XLA does not replay the exchange: unset XLA_FLAGS and XLA_PYTHON_CLIENT_ALLOCATOR")
        return f"{outcome.rows} rows of each rank equal NumPy's, and the graph replays without Python"

    def speed(self) -> str:
        counts = _TIMED_TOKENS if on_gpu() else _TIMED_TOKENS[:1]
        times = [exchange_timing.microseconds(self._exchange(), self._config, count, self._ranks) for count in counts]
        figures = [f"{time:,.0f} us for {count} tokens" for time, count in zip(times, counts, strict=True)]
        return f"there and back takes {' and '.join(figures)} of each rank"

    def _model_config(self) -> ModelConfig:
        size = self._group.size
        if self._source is None:  # Any group can be checked, so the shape's experts are rounded up.
            return dataclasses.replace(self._config, num_experts=size * ceil_div(self._config.num_experts, size))
        config = Checkpoint(self._source).config
        meshes.check_experts_divide(config.num_experts, size)
        return config

    @property
    def _experts(self) -> int:
        return self._config.num_experts // self._group.size

    def _exchange(self) -> Exchange:
        hidden = self._config.hidden_size
        return choose_exchange(self._exchange_name, self._mesh, self._experts, hidden, self._dtype.name)

    def _probe(self, capture: bool) -> exchange_values.Outcome:
        probe = ExchangeProbe(self._exchange(), self._experts, self._group.rank, capture)
        outcome = exchange_values.run(probe, self._config.hidden_size, self._dtype, seed=self._ranks.rank)
        if outcome.wrong_rows:
            raise ValueError(
                f"{outcome.wrong_rows} of {outcome.rows} rows came back wrong: do not run on these ranks before you "
                "have tried the other --exchange, and reinstalled the library of the one that fails"
            )
        return outcome
