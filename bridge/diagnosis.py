"""What torch can tell `jax-moe doctor` about this machine."""

import itertools

import torch


def cuda_version() -> str | None:
    return torch.version.cuda


def pairs_without_peer_access() -> list[tuple[int, int]]:
    pairs = itertools.combinations(range(torch.cuda.device_count()), 2)
    return [pair for pair in pairs if not torch.cuda.can_device_access_peer(*pair)]
