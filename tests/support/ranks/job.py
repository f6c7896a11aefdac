"""Importing this joins the job. It has what all checks share; `mesh` is that of the check which is running."""

import atexit
import gc
import json
import socket
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import jax_moe
from jax_moe import SamplingParams

port, RANKS, RANK = map(int, sys.argv[1:4])
FOLDER = Path(sys.argv[4])
GIVEN = json.loads((FOLDER / "given.json").read_text())
SMALL = {"block_size": 8, "max_num_seqs": 4, "max_num_batched_tokens": 32, "max_model_len": 64}
# Each rank traces every shape of step, and one short prompt needs few.
FOR_ONE_PROMPT = SMALL | {"max_num_seqs": 1, "max_num_batched_tokens": 4}
GREEDY = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True)

atexit.unregister(gc.freeze)  # A test checks that the ranks exit cleanly, so they exit as a user's do.
if "hosts" in GIVEN:
    socket.gethostname = lambda: GIVEN["hosts"][RANK]
mesh = jax_moe.distributed.initialize(f"127.0.0.1:{port}", RANKS, RANK)
ON_GPU = jax.default_backend() == "gpu"
DTYPE, NOISE = (jnp.bfloat16, 0.01) if ON_GPU else (np.float32, 1e-5)


def own(array):
    return np.split(np.asarray(array), RANKS)[RANK]


def group_size():
    return mesh.shape["experts"]


def own_experts(array):
    return np.split(np.asarray(array), group_size())[RANK % group_size()]


def sharded(array, on=None):
    on = on or mesh
    return jax.make_array_from_process_local_data(NamedSharding(on, PartitionSpec(on.axis_names)), own(array))


def sharded_experts(array):
    return jax.make_array_from_process_local_data(NamedSharding(mesh, PartitionSpec("experts")), own_experts(array))


def shard(array):
    return np.asarray(array.addressable_data(0), np.float32)


def ids_of(results):
    return [result.outputs[0].token_ids for result in results]
