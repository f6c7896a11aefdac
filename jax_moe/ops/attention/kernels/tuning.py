"""The sizes of attention's tiles. They were measured on Hopper, with GPT-OSS's heads."""

from jax_moe.ops.attention.kernels import backward, forward

_HOPPER = 90
_MOST_TOKENS_FOR_SMALL_TILES = 2
_MOST_TOKENS_FOR_WIDE_FP8_TILES = 64  # With more, there are tiles enough to give each only one warp.
_MOST_DECODES = 1024  # Up to here, a step may be all decodes, which need more loads in flight than a prompt does.
_FEWEST_SHARING = 4  # Requests in a step. Fewer would gain less than looking for a common prefix costs.
_SHORTEST_SPLIT_WINDOW = 1024
_INVARIANT_PART = 2048  # A prompt pays for each part, and a lone decode for a long one.


def for_forward(capability: int, tokens: int, head_dim: int, window: int | None) -> forward.Tuning:
    if not _is_tuned(capability, head_dim):
        return forward.Tuning(rows=64, keys=64, warps=4, stages=3, peels=True)
    if tokens <= _MOST_TOKENS_FOR_SMALL_TILES:
        return forward.Tuning(rows=16, keys=128, warps=4, stages=3, peels=False)
    if window:
        return forward.Tuning(rows=64, keys=32, warps=4, stages=5, peels=False, registers=96)
    if tokens <= _MOST_DECODES:
        return forward.Tuning(rows=64, keys=64, warps=4, stages=5, peels=True, registers=128)
    return forward.Tuning(rows=128, keys=128, warps=8, stages=3, peels=True, registers=128)


def for_fp8_forward(capability: int, tokens: int, head_dim: int, window: int | None) -> forward.Tuning:
    """Return sizes for an FP8 cache. Short tiles convert keys in registers, and tall ones through shared memory."""
    if not _is_tuned(capability, head_dim) or tokens > _MOST_DECODES:
        return for_forward(capability, tokens, head_dim, window)
    if tokens <= _MOST_TOKENS_FOR_WIDE_FP8_TILES:
        return forward.Tuning(rows=16, keys=128, warps=4, stages=3, peels=False)
    return forward.Tuning(rows=16, keys=32 if window else 64, warps=1, stages=3, peels=True)


def for_invariant_forward(capability: int, tokens: int, head_dim: int, window: int | None) -> forward.Tuning:
    """Return sizes that all sum in one order: each reads as many keys at once, and gives each warp whole rows."""
    sizes = for_forward(capability, _MOST_DECODES, head_dim, window)
    if window:
        return sizes
    if tokens > _MOST_DECODES and _is_tuned(capability, head_dim):
        return sizes._replace(rows=128, warps=8, stages=4, part=_INVARIANT_PART)
    return sizes._replace(registers=None, part=_INVARIANT_PART)


def splits_keys(window: int | None, batch_invariant: bool) -> bool:
    return window is None or (window >= _SHORTEST_SPLIT_WINDOW and not batch_invariant)


def shares_prefixes(requests: int, height: int, window: int | None, batch_invariant: bool) -> bool:
    """Return whether decodes read a common prefix together. Where that prefix ends depends on the batch."""
    return requests >= _FEWEST_SHARING and height > 1 and window is None and not batch_invariant


def for_backward(capability: int, head_dim: int, window: int | None) -> tuple[backward.Tuning, backward.Tuning]:
    """Return the sizes for the queries' gradients, and those for the keys' and values'."""
    square = backward.Tuning(queries=64, keys=64, warps=4, stages=2)
    if not _is_tuned(capability, head_dim):
        return square._replace(keys=32), square._replace(queries=32)
    if window:
        return square, square._replace(stages=3)
    return square._replace(queries=128, stages=3), square._replace(queries=128)


def _is_tuned(capability: int, head_dim: int) -> bool:
    """Return whether sizes were measured for this. Others get sizes that fit the smallest shared memory, of 99 KiB."""
    return capability == _HOPPER and head_dim <= 64
