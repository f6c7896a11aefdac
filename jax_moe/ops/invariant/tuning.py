"""The tiles of the product. They were measured on an H100, with GPT-OSS's matrices, and change no bit."""

import triton

from jax_moe.ops.invariant.product import Tile

_HOPPER = 90
_BUSY_PROGRAMS = 120  # With fewer, much of the card is idle.

# The largest come first.
_HOPPER_TILES = (
    Tile(tokens=128, outputs=128, step=64, warps=4, stages=3),
    Tile(tokens=64, outputs=128, step=64, warps=4, stages=4),
    Tile(tokens=64, outputs=64, step=128, warps=4, stages=4),
    Tile(tokens=64, outputs=32, step=128, warps=4, stages=6),
    Tile(tokens=32, outputs=32, step=256, warps=4, stages=4),
    Tile(tokens=16, outputs=32, step=256, warps=4, stages=4),
    Tile(tokens=16, outputs=16, step=256, warps=2, stages=6),
)


def for_product(capability: int, tokens: int, inputs: int, outputs: int) -> Tile:
    """Return the largest tile that the matrices fill, and of which there are enough to keep the card busy."""

    def suits(tile: Tile) -> bool:
        tiles = triton.cdiv(tokens, tile.tokens) * triton.cdiv(outputs, tile.outputs)
        return tile.tokens <= _padded(tokens) and tile.outputs <= _padded(outputs) and tiles >= _BUSY_PROGRAMS

    tile = next(filter(suits, _HOPPER_TILES), _HOPPER_TILES[-1])
    if capability != _HOPPER:  # This fits the smallest shared memory, of 99 KiB.
        tile = tile._replace(step=64, stages=3)
    return tile._replace(step=min(tile.step, _padded(inputs)))


def _padded(size: int) -> int:
    return max(16, triton.next_power_of_2(size))
