"""Checks of how a job is set up: its sockets, its groups, and what `jax-moe doctor` finds."""

import re
from contextlib import ExitStack
from unittest import mock

from tests.support.ranks import job
from tests.support.ranks.job import (
    GIVEN,
    RANK,
)


def loopback_only():
    import psutil

    listening = {c.laddr.ip for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN}
    assert listening and listening <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}, listening


def groups_by_hosts():
    from jax_moe.distributed import groups

    assert dict(job.mesh.shape) == {"groups": 2, "experts": 2}
    assert groups.single_group_unless(job.mesh, fits=lambda ranks: ranks == 2) is job.mesh
    assert dict(groups.single_group_unless(job.mesh, fits=lambda ranks: RANK != 3).shape) == {"groups": 1, "experts": 4}


def doctor():
    """On sound ranks, and then with one that has another torch and whose exchange swaps two rows."""
    from bridge.exchange.all_to_all import AllToAll
    from jax_moe.tools.doctor import cluster
    from jax_moe.tools.doctor import machine as one_rank

    def findings():
        with mock.patch.object(one_rank, "moe_call", lambda: "skipped"):
            found = cluster.examine(job.mesh, GIVEN["mxfp4"], "auto", "auto")
            return {name: f"{verdict}: {text}" for name, verdict, text in found}

    sound = findings()
    assert sound["eager values"] == "ok: 2304 rows of each rank equal NumPy's", sound
    assert sound["same versions"] == "ok: on every rank" and sound["speed"].startswith("ok: there and back takes")

    installed, sum_at_owners = one_rank.installed, AllToAll._sum_at_owners
    with ExitStack() as faults:
        if RANK == 1:
            other_torch = mock.Mock(side_effect=lambda name: "2.99" if name == "torch" else installed(name))
            faults.enter_context(mock.patch.object(one_rank, "installed", other_torch))
            swapping = mock.patch.object(
                AllToAll, "_sum_at_owners", lambda self, rows: sum_at_owners(self, rows[[1, 0, *range(2, len(rows))]])
            )
            faults.enter_context(swapping)
        faulty = findings()
    assert faulty["same versions"].startswith("FAILED: rank 1: torch is 2.99, and 2."), faulty
    assert re.match(r"FAILED: rank 0: \d+ of 2304 rows came back wrong", faulty["eager values"]), faulty
    assert "speed" not in faulty
