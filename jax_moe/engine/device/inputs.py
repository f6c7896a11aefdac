"""What the host tells the device about its requests, as tables of int32 that stay on the device.

Only the entries that change are sent. A decode's token and position are not among them, since the device has them. So
while the same requests decode, nothing is sent but a new page now and then.
"""

import math
from array import array
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe.engine.limits import Limits
from jax_moe.engine.scheduling.request import Request
from jax_moe.engine.scheduling.scheduler import Plan, Scheduled
from jax_moe.ops.attention.batch import PageTables
from jax_moe.sampling_params import DEVICE_PARAMETERS

Value = TypeVar("Value")

ON_DEVICE = -1  # In place of a decode's position.
_LARGEST_OPTION = 1e30  # Within float32.
_OPTIONS = np.dtype(
    [("prompt_length", np.int32), ("bias_count", np.int32), ("lora_slot", np.int32)]
    + [("seed_high", np.uint32), ("seed_low", np.uint32)]
    + [(name, np.int32 if each.kind is int else np.float32) for name, each in DEVICE_PARAMETERS.items()]
)
_OPTION_NAMES = list(_OPTIONS.names or ())


class Row(NamedTuple, Generic[Value]):
    """One request of the step. For padding, `query_start` is past every token, and the other fields are zero."""

    slot: Value
    query_start: Value
    query_count: Value
    first_position: Value
    samples: Value  # Whether a token is drawn after its last query.
    next_token: Value  # If not: the prompt's token that follows.
    reports_prompt: Value  # Whether the results of all its queries are read.


class Inputs(NamedTuple, Generic[Value]):
    rows: Value  # [fields, slots]: a column for each `Row`, in the plan's order.
    tokens: Value  # [step tokens]: those of the prompts.
    # These are by slot:
    options: Value  # [slots, options]
    full_pages: Value  # [slots, table width]
    window_pages: Value


def shapes(limits: Limits) -> Inputs[tuple[int, ...]]:
    table = (limits.slots, limits.table_width)
    return Inputs(
        (len(Row._fields), limits.slots), (limits.step_tokens,), (limits.slots, len(_OPTION_NAMES)), table, table
    )


def rows_of(inputs: Inputs[jax.Array], count: int) -> Row[jax.Array]:
    return Row(*inputs.rows[:, :count])


def options_of(inputs: Inputs[jax.Array], slots: jax.Array) -> dict[str, jax.Array]:
    own = inputs.options[slots]
    return {name: jax.lax.bitcast_convert_type(own[:, at], _OPTIONS[name]) for at, name in enumerate(_OPTION_NAMES)}


def page_tables(inputs: Inputs[jax.Array], slots: jax.Array) -> PageTables:
    return PageTables(inputs.full_pages, inputs.window_pages, slots)


def apply_changes(changes: jax.Array, inputs: Inputs[jax.Array]) -> Inputs[jax.Array]:
    """Write `changes` [2, count]: indices into the tables laid end to end, or -1 for padding, and their values."""
    indices, values = changes
    written = []
    for table in inputs:
        flat = table.reshape(-1).at[jnp.where(indices < 0, table.size, indices)].set(values, mode="drop")
        written.append(flat.reshape(table.shape))
        indices = indices - table.size
    return Inputs(*written)


class InputWriter:
    """Works out the changes that take the device's `Inputs` from one plan to the next."""

    def __init__(self, limits: Limits, returns_routing: bool) -> None:
        self._limits = limits
        self._returns_routing = returns_routing
        sizes = [math.prod(shape) for shape in shapes(limits)]
        self._offsets = Inputs(*np.cumsum([0, *sizes[:-1]]).tolist())
        self._rows = np.zeros(shapes(limits).rows, np.int32)  # As the device has them.
        # The other changes, as runs of consecutive entries.
        self._starts: list[int] = []
        self._lengths: list[int] = []
        self._values = array("i")

    def changes(self, plan: Plan) -> np.ndarray:
        """Return the argument for `apply_changes`."""
        self._starts, self._lengths, self._values = [], [], array("i")
        rows: list[tuple[int | None, ...]] = []
        query_start = 0
        for scheduled in plan.scheduled:
            request = scheduled.request
            if not request.pages.uploaded:
                self._write_options(request)
            if request.pages.uploaded < request.pages.covered:
                self._write_pages(request)
            if scheduled.start is None:
                rows.append((request.slot, query_start, scheduled.query_count, ON_DEVICE, True, 0, False))
            else:
                rows.append(self._write_prompt(scheduled, scheduled.start, query_start))
            query_start += scheduled.query_count

        before, self._rows = self._rows, np.zeros_like(self._rows)
        Row(*self._rows).query_start[:] = self._limits.step_tokens
        self._rows[:, : len(rows)] = np.array(rows, np.int32).reshape(-1, len(Row._fields)).T
        changed = np.flatnonzero(self._rows != before)
        starts, lengths = np.array([self._starts, self._lengths], np.int64)
        in_runs = np.repeat(starts - (lengths.cumsum() - lengths), lengths) + np.arange(len(self._values))
        indices = np.concatenate([self._offsets.rows + changed, in_runs])
        return np.array([indices, np.concatenate([self._rows.flat[changed], self._values])], np.int32)

    def _write(self, start: int, values: list[int]) -> None:
        self._starts.append(start)
        self._lengths.append(len(values))
        self._values.fromlist(values)

    def _write_prompt(self, scheduled: Scheduled, start: int, query_start: int) -> Row[int]:
        request = scheduled.request
        assert request.slot is not None
        tokens = request.tokens.between(start, start + scheduled.query_count + 1)
        self._write(self._offsets.tokens + query_start, tokens[: scheduled.query_count])
        reports = self._returns_routing or request.params.prompt_logprobs is not None
        return Row(request.slot, query_start, scheduled.query_count, start, scheduled.max_tokens, tokens[-1], reports)

    def _write_options(self, request: Request) -> None:
        assert request.slot is not None
        params = request.params
        own = (request.prompt_length, len(params.logit_bias or ()), request.lora_slot, *divmod(request.seed, 2**32))
        columns = (min(getattr(params, name), _LARGEST_OPTION) for name in DEVICE_PARAMETERS)
        values = np.array([(*own, *columns)], _OPTIONS).view(np.int32).tolist()
        self._write(self._offsets.options + request.slot * len(values), values)

    def _write_pages(self, request: Request) -> None:
        assert request.slot is not None
        table = request.pages
        row = request.slot * self._limits.table_width
        self._write(self._offsets.full_pages + row + table.uploaded, table.full[table.uploaded : table.covered])
        for index, page in table.window.items():
            if index >= table.uploaded:
                self._write(self._offsets.window_pages + row + index, [page])
        table.uploaded = table.covered
