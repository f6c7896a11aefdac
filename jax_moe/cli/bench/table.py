"""Prints the benchmarks' rows as they come, so that a run that is cut short loses none."""

import json
from collections.abc import Iterable, Mapping

from jax_moe.tools.bench.rows import Row

_COLUMN_WIDTH = 10
_WIDER_COLUMNS = {"case": 21, "profile": 21, "lossy": 14, "device": 21, "peer": 11}
_LONGEST_KERNEL_NAME = 100  # The name of a C++ kernel can fill a screen.


def show(rows: Iterable[Row], as_json: bool, prints: bool = True) -> None:
    """Print the rows, with a new heading whenever their fields change. Raises at the end if a case has failed.

    Every rank of a job computes its rows, but only one `prints`.
    """
    fields: list[str] = []
    failed = []
    for row in rows:
        if "error" in row:
            failed.append(str(row["case"]))

        if not prints:
            continue
        if as_json:
            print(json.dumps(row), flush=True)
            continue

        if list(row) != fields:
            fields = list(row)
            print()
            _print_line({field: field.replace("_", " ") for field in fields})
        _print_line({field: "-" if value is None else str(value) for field, value in row.items()})

    if failed:
        raise RuntimeError(f"these cases failed: {', '.join(failed)}")


def _print_line(cells: Mapping[str, str]) -> None:
    padded = []
    for field, cell in cells.items():
        width = max(len(field), _WIDER_COLUMNS.get(field, _COLUMN_WIDTH))
        padded.append(cell[:_LONGEST_KERNEL_NAME] if field == "kernel" else cell.rjust(width))
    print("  ".join(padded), flush=True)
