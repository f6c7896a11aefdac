"""Draws the benchmarks' rows: for each number of experts, a panel for the layer and one for the engine."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from jax_moe.textfile import JsonObject

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The label and the style of each field of a layer's row.
_LINES = {
    "floor_us": ("floor", "k--"),
    "jax_moe_us": ("jax-moe", "C0o-"),
    "pure_jax_us": ("pure JAX", "C2^-"),
}
_WORK_FIELDS = ("case", "requests", "experts", "lossy")  # Rows that agree in these timed the same work.
_BAR_HEIGHT = 0.4
_PANEL_WIDTH = 5.6  # In inches, as are the heights.
_LAYER_HEIGHT = 3.6
_CASE_HEIGHT = 0.42


def draw(rows: Sequence[JsonObject], path: Path) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError('the plot needs matplotlib: pip install ".[plot]" in the checkout') from error

    engines = _by_experts([row for row in rows if row.get("floor_tok_per_s")])
    layers = _by_experts([row for row in rows if "jax_moe_us" in row])
    peers = [row for row in rows if "peer" in row]
    if not engines and not layers:
        raise ValueError("there are no rows of the layer or the engine to draw")

    heights = []
    if engines:
        heights.append(1.2 + _CASE_HEIGHT * max(map(len, engines)))
    if layers:
        heights.append(_LAYER_HEIGHT)
    columns = max(len(engines), len(layers))

    figure = Figure((_PANEL_WIDTH * columns, sum(heights)), layout="constrained")
    figure.suptitle(next((row["device"] for row in rows if "device" in row), ""))
    grid = figure.add_gridspec(len(heights), columns, height_ratios=heights)
    for column, own_rows in enumerate(engines):
        _draw_engine(figure.add_subplot(grid[0, column]), own_rows, peers)
    for column, own_rows in enumerate(layers):
        _draw_layer(figure.add_subplot(grid[-1, column]), own_rows)
    figure.savefig(path, dpi=110)


def _by_experts(rows: Sequence[JsonObject]) -> list[list[JsonObject]]:
    counts = sorted({row.get("experts", 0) for row in rows})
    return [[row for row in rows if row.get("experts", 0) == count] for count in counts]


def _draw_layer(axes: "Axes", rows: Sequence[JsonObject]) -> None:
    for field, (label, style) in _LINES.items():
        measured = [row for row in rows if row[field]]
        if measured:
            tokens = [row["tokens"] for row in measured]
            axes.loglog(tokens, [row[field] for row in measured], style, label=label, markersize=4)

    axes.set(title=f"One MoE layer, {rows[0]['experts']} experts", xlabel="tokens", ylabel="microseconds")
    axes.legend()


def _draw_engine(axes: "Axes", rows: Sequence[JsonObject], peers: Sequence[JsonObject]) -> None:
    def draw_bar(place: float, speed: int, floor: int, name: str, colour: str) -> None:
        bar = axes.barh(place, speed / floor, _BAR_HEIGHT, color=colour)
        axes.bar_label(bar, [f" {speed:,} {name}"], fontsize=8)

    for place, row in enumerate(rows):
        floor = row["floor_tok_per_s"]
        draw_bar(place - _BAR_HEIGHT / 2, row["tok_per_s"], floor, "jax-moe", "C0")
        if peer := _peer_of(row, peers):
            draw_bar(place + _BAR_HEIGHT / 2, peer["peer_tok_per_s"], floor, peer["peer"], "C1")

    axes.axvline(1, color="k", linestyle="--")
    axes.set_yticks(range(len(rows)), [row["case"] for row in rows])
    axes.set_title(f"Tokens a second, {rows[0]['weights_GB']:.1f} GB of weights")
    axes.set(xlabel="share of the floor's speed", xlim=(0, 1.3))
    axes.invert_yaxis()


def _peer_of(row: JsonObject, peers: Sequence[JsonObject]) -> JsonObject | None:
    """Return the peer's fastest row for the same work."""
    same = [peer for peer in peers if all(peer.get(field) == row.get(field) for field in _WORK_FIELDS)]
    return max(same, key=lambda peer: peer["peer_tok_per_s"], default=None)
