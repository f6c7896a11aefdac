"""One process of a test job: python -m tests.support.ranks PORT RANKS RANK FOLDER CHECK...

A CHECK names a function of one of the modules here, and CHECK:G runs it in groups of G ranks. None needs a JAX
collective unless it says so.
"""

import sys

import jax_moe
from tests.support.ranks import cluster, exchange, inference, job, saving, training

for check in sys.argv[5:]:
    name, _, size = check.partition(":")
    (module,) = [each for each in (cluster, exchange, inference, saving, training) if hasattr(each, name)]
    job.mesh = jax_moe.distributed.initialize(expert_parallel_size=int(size) if size else None)
    getattr(module, name)()
    print(f"passed {check}", flush=True)
