"""A picture of the benchmarks' rows."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

Row = dict[str, Any]

_LINES = {
    "floor_us": ("floor", "k--"),
    "jax_moe_us": ("jax-moe", "C0o-"),
    "marlin_us": ("Marlin", "C1s-"),
    "pure_jax_us": ("pure JAX", "C2^-"),
}
# For 20b on one H100, in tokens a second. The sources are in docs/performance.md.
_PUBLISHED = {
    "decode-1": ("vLLM", 307),
    "single": ("vLLM", 307),
    "full-load": ("TensorRT-LLM", 11_403),
    "prefill": ("vLLM", 32_000),
}


def _layer(axes: Any, rows: list[Row]) -> None:
    for key, (label, style) in _LINES.items():
        if points := [(row["tokens"], row[key]) for row in rows if row[key]]:
            axes.loglog(*zip(*points, strict=True), style, label=label, markersize=4)
    axes.set(title=f"One MoE layer, {rows[0]['experts']} experts", xlabel="tokens", ylabel="microseconds")
    axes.legend()


def _engine(axes: Any, rows: list[Row], with_peers: bool) -> None:
    for place, row in enumerate(rows):
        bars = [("jax-moe", row["tok_per_s"], "C0")]
        if with_peers and (peer := _PUBLISHED.get(row["case"])):
            bars.append((f"{peer[0]} (published)", peer[1], "C7"))
        for offset, (name, speed, colour) in enumerate(bars):
            bar = axes.barh(place + 0.4 * offset, speed / row["floor_tok_per_s"], 0.38, color=colour)
            axes.bar_label(bar, [f" {speed:,} {name}"], fontsize=8)
    axes.axvline(1, color="k", linestyle="--")
    axes.set_yticks(range(len(rows)), [row["case"] for row in rows])
    axes.set(title="LLM.generate, tokens a second", xlabel="share of the floor's speed", xlim=(0, 1.1))
    axes.invert_yaxis()


def draw(rows: Sequence[Row], path: Path) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError('the plot needs matplotlib: pip install ".[plot]" in the checkout') from error

    layers, cases = [row for row in rows if "jax_moe_us" in row], [row for row in rows if "floor_tok_per_s" in row]
    counts, device = (
        sorted({row["experts"] for row in layers}),
        next((row["device"] for row in rows if "device" in row), ""),
    )
    if not (panels := len(counts) + bool(cases)):
        raise ValueError("there are no rows of the layer or the engine to draw")
    figure = Figure((4.6 * panels, 3.8), layout="constrained")
    figure.suptitle(device)
    axes = figure.subplots(1, panels, squeeze=False)[0]
    for own, count in zip(axes, counts, strict=False):
        _layer(own, [row for row in layers if row["experts"] == count])
    if cases:
        _engine(axes[-1], cases, "H100" in device and all(13 < row["weights_GB"] < 15 for row in cases))
    figure.savefig(path, dpi=110)
