"""Packs a request's examples into rows of few shapes, since each shape compiles a program."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jax_moe.tinker.wire.training import Example
from jax_moe.validation import next_power_of_two

_FULL_ROW = {"gpu": 8192, "cpu": 512}  # Tokens. Only an example that is longer gets a longer row.


class Row(NamedTuple):
    """Examples end to end. Each is followed by one spare token, since an example's last token is never scored."""

    tokens: np.ndarray  # [time]
    length: np.ndarray  # A scalar: where the padding begins.
    example_ids: np.ndarray  # [time]
    targets: np.ndarray  # [time - 1, k]
    inputs: dict[str, np.ndarray]  # [time - 1, k] each.


def full_row_tokens(context_length: int) -> int:
    return min(_FULL_ROW[jax.default_backend()], context_length)


def pack(examples: Sequence[Example], context_length: int) -> Iterator[tuple[Row, dict[int, int]]]:
    """Yield each row, and the position at which each of its examples starts, by the example's index."""
    full = full_row_tokens(context_length)
    sizes = [len(example.tokens) + 1 for example in examples]
    num_targets = next_power_of_two(max(example.targets[0].size for example in examples))

    # Put each example into the first row that has room for it, the longest example first.
    starts_by_row: list[dict[int, int]] = []
    lengths: list[int] = []
    for index in sorted(range(len(examples)), key=lambda index: -sizes[index]):
        row = next((row for row, length in enumerate(lengths) if length + sizes[index] <= full), len(lengths))
        if row == len(lengths):
            starts_by_row.append({})
            lengths.append(0)
        starts_by_row[row][index] = lengths[row]
        lengths[row] += sizes[index]

    for starts, length in zip(starts_by_row, lengths, strict=True):
        time = next((size for size in (full // 16, full // 4, full) if size >= length), next_power_of_two(length))
        placed = {start: examples[index] for index, start in starts.items()}
        yield _row(placed, length, min(time, context_length), num_targets), starts


def _row(placed: dict[int, Example], length: int, time: int, num_targets: int) -> Row:
    row = Row(
        tokens=np.zeros(time, np.int32),
        length=np.array(length, np.int32),
        example_ids=np.zeros(time, np.int32),
        targets=np.zeros((time - 1, num_targets), np.int32),
        inputs={name: np.zeros((time - 1, num_targets), np.float32) for name in placed[0].inputs},
    )
    for number, (start, example) in enumerate(placed.items()):
        count = len(example.tokens)
        cells = _cells(example, start)
        row.tokens[start : start + count] = example.tokens
        row.example_ids[start:] = number
        row.targets[cells] = example.targets.reshape(count, -1)
        for name, values in example.inputs.items():
            row.inputs[name][cells] = values.reshape(count, -1)
    return row


def _cells(example: Example, start: int) -> tuple[slice, slice]:
    return slice(start, start + len(example.tokens)), slice(example.targets[0].size)


def unpack(values: np.ndarray, example: Example, start: int) -> np.ndarray:
    """Return an example's part of a row's `values` [time - 1, k], in the shape of its targets."""
    return values[_cells(example, start)].reshape(example.targets.shape)
