"""The tiles of the product. They were measured on an H200, with GPT-OSS's matrices, and change no bit."""

import triton

from jax_moe.ops.invariant.product import Tile

_HOPPER = 90
_MULTIPROCESSORS = 132
_BUSY_PROGRAMS = 80  # Fewer cannot keep the card's memory busy.
_LONG_WAVES = 6  # From here on, it no longer matters how full the last wave of tiles is.

# The largest come first.
_HOPPER_TILES = (
    Tile(tokens=128, outputs=128, step=64, warps=4, stages=5, programs=_MULTIPROCESSORS),
    Tile(tokens=64, outputs=128, step=128, warps=4, stages=4),
    Tile(tokens=64, outputs=64, step=128, warps=4, stages=6),
    Tile(tokens=64, outputs=32, step=256, warps=4, stages=4),
    Tile(tokens=32, outputs=128, step=64, warps=4, stages=4),
    Tile(tokens=32, outputs=64, step=256, warps=4, stages=4),
    Tile(tokens=32, outputs=32, step=256, warps=4, stages=4),
    Tile(tokens=16, outputs=128, step=128, warps=4, stages=4),
    Tile(tokens=16, outputs=64, step=256, warps=4, stages=4),
    Tile(tokens=16, outputs=32, step=256, warps=4, stages=4),
    Tile(tokens=16, outputs=16, step=256, warps=2, stages=4),
)


def for_product(capability: int, tokens: int, inputs: int, outputs: int) -> Tile:
    """Return the largest tile that the matrices fill, and of which there are enough to keep the card busy."""

    def count(tile: Tile) -> int:
        return triton.cdiv(tokens, tile.tokens) * triton.cdiv(outputs, tile.outputs)

    def suits(tile: Tile) -> bool:
        return tile.tokens <= _padded(tokens) and tile.outputs <= _padded(outputs) and count(tile) >= _BUSY_PROGRAMS

    tile = next(filter(suits, _HOPPER_TILES), _HOPPER_TILES[-1])
    if tile.programs and count(tile) > _LONG_WAVES * _MULTIPROCESSORS:
        tile = tile._replace(stages=3, programs=None)  # Then two blocks share a multiprocessor.
    if capability != _HOPPER:  # This fits the smallest shared memory, of 99 KiB.
        tile = tile._replace(step=64, stages=3, programs=None)
    return tile._replace(step=min(tile.step, _padded(inputs)))


def _padded(size: int) -> int:
    return max(16, triton.next_power_of_2(size))
