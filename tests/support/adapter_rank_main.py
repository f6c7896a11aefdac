"""One rank's part of the adapters' gradients: adapter_rank_main.py PORT RANKS RANK CHECKPOINT FOLDER

Ranks that share a GPU have no JAX collective, so each leaves its part in FOLDER. For attention, that is the gradient of
its own sequences' loss. For the experts, it is the gradient of every rank's loss, to its own experts' adapters.
"""

import sys
from pathlib import Path

import numpy as np
from flax import nnx

import jax_moe
from jax_moe.model import sharding
from tests.support.checkpoints import by_name

port, ranks, rank = map(int, sys.argv[1:4])
checkpoint, folder = map(Path, sys.argv[4:])
mesh = jax_moe.distributed.initialize(f"127.0.0.1:{port}", ranks, rank)

model = sharding.own_part(jax_moe.load(checkpoint, mesh=mesh, adapter=folder / "adapter"), mesh)
model.mesh = None
batch = np.load(folder / "batch.npz")
ids, routing = (np.split(batch[name], ranks)[rank] for name in ("ids", "routing"))

gradient = nnx.grad(lambda model: model.logprobs(ids, None, routing).sum(), argnums=nnx.DiffState(0, nnx.LoRAParam))
np.savez(folder / f"gradients-{rank}.npz", **by_name(nnx.jit(gradient)(model)))
