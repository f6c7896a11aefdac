"""The tiles of the screen's kernels. They change no token."""

from typing import NamedTuple

from jax_moe.ops.screen import bounds, survivors

_HOPPER = 90


class Tiles(NamedTuple):
    bounds: bounds.Tile
    survivors: survivors.Tile


# By the most rows for which they serve.
_HOPPER_TILES = {
    16: Tiles(bounds.Tile(64, 256, warps=4, stages=4), survivors.Tile(1024, 32, 256, warps=4, stages=4)),
    32: Tiles(bounds.Tile(128, 128, warps=4, stages=4), survivors.Tile(1024, 32, 256, warps=4, stages=4)),
}
# These fit the smallest shared memory, of 99 KiB.
_OTHER_TILES = Tiles(
    bounds.Tile(128, 128, warps=8, stages=3, tma=False), survivors.Tile(1024, 32, 128, warps=4, stages=3)
)

MAX_ROWS = max(_HOPPER_TILES)  # With more, arithmetic takes the time that the smaller reads save.


def for_rows(capability: int, rows: int) -> Tiles:
    if rows > MAX_ROWS:
        raise ValueError(f"a screened head takes at most {MAX_ROWS} rows, not {rows}")
    return (
        next(tiles for most, tiles in _HOPPER_TILES.items() if rows <= most) if capability == _HOPPER else _OTHER_TILES
    )
