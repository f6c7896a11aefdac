"""MXFP4 weights in a checkpoint's order of bytes, unpacked in plain PyTorch."""

import functools

import torch

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # Of an MXFP4 code's three low bits. The fourth is its sign.
_SCALE_BIAS = 127  # A scale of s stands for 2 ** (s - 127).


def unpack(blocks: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """MXFP4 blocks [..., groups, 16] and scales [..., groups] as values [..., groups * 32]."""
    table = _byte_values(dtype, blocks.device)
    values = table.index_select(0, blocks.flatten().int())
    values = values.view(*scales.shape, -1)  # [..., groups, 32]

    factors = torch.exp2(scales.float() - _SCALE_BIAS).to(dtype)
    return values.mul_(factors[..., None]).flatten(-2)


def unpack_matrices(out: torch.Tensor, blocks: torch.Tensor, scales: torch.Tensor) -> None:
    """Write `out` [experts, inputs, outputs]. One expert at a time, since the temporaries are torch's."""
    for matrix, own_blocks, own_scales in zip(out, blocks, scales, strict=True):
        matrix.copy_(unpack(own_blocks, own_scales, out.dtype).T)


@functools.cache
def _byte_values(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """[256, 2]: the two values of each MXFP4 byte, low nibble first."""
    values = [sign * magnitude for sign in (1, -1) for magnitude in _MAGNITUDES]
    return torch.tensor([(low, high) for high in values for low in values], dtype=dtype, device=device)
