"""What each process of a job against the object store runs: store_main.py PORT RANK FOLDER CHECK...

The store's client reads its settings as it is imported, so it lives in these processes and not in pytest's.
"""

import os
import socket
import sys
from pathlib import Path
from unittest import mock

import fsspec
import jax
import numpy as np
import pytest
from flax import nnx

import jax_moe
from jax_moe.checkpoint.reader import Checkpoint
from jax_moe.checkpoint.storage.stores import StoreFolder
from jax_moe.cli import main
from tests.support.processes import ROOT

PORT, RANK = map(int, sys.argv[1:3])
FOLDER = Path(sys.argv[3])
VERSION_1 = ROOT / "tests/fixtures/version-1"


def refuse_other_hosts(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and arguments[0].family != socket.AF_UNIX:
        host = arguments[1][0]
    else:
        return
    if host != "127.0.0.1":
        print(f"refused to contact {host}", flush=True)
        os._exit(1)


sys.addaudithook(refuse_other_hosts)
bucket = fsspec.filesystem("gs", use_listings_cache=False)


def contents(url):
    return {name.removeprefix(url.removeprefix("gs://")): bucket.cat_file(name) for name in bucket.find(url)}


def assert_same(got, want):
    """In the weights that this rank holds."""
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_array_equal(ours.addressable_data(0), theirs.addressable_data(0))


def before_each_upload(action):
    upload = StoreFolder.upload

    def patched(self, path, name):
        action(name)
        upload(self, path, name)

    return mock.patch.object(StoreFolder, "upload", patched)


def every_byte_survives():
    """Small objects go up in one request, which ends them with a line break, and large ones in a session."""
    store = StoreFolder("gs://bucket/bytes")
    large = np.random.default_rng(0).bytes(6 << 20)
    for data in (b"a\r", b"a\n", b"a\r\n", bytes(range(256)), large):
        (FOLDER / "sent").write_bytes(data)
        store.upload(FOLDER / "sent", "object")
        store.download("object", FOLDER / "received")
        assert (FOLDER / "received").read_bytes() == data


def round_trip():
    assert main(["convert", str(VERSION_1), "gs://bucket/[a] b/hf"]) == 0
    assert main(["convert", "gs://bucket/[a] b/hf/", "gs://bucket/[a] b/orbax"]) == 0
    assert main(["convert", "gs://bucket/[a] b/orbax", str(FOLDER / "back")]) == 0
    assert main(["convert", str(VERSION_1), str(FOLDER / "direct")]) == 0

    want = {f"/{path.name}": path.read_bytes() for path in (FOLDER / "direct").iterdir()}
    assert contents("gs://bucket/[a] b/hf") == want
    assert {f"/{path.name}": path.read_bytes() for path in (FOLDER / "back").iterdir()} == want


def never_overwritten():
    before = contents("gs://bucket/[a] b/hf")
    with pytest.raises(FileExistsError, match="never overwritten"):
        jax_moe.save(jax_moe.load(VERSION_1), "gs://bucket/[a] b/hf")
    assert contents("gs://bucket/[a] b/hf") == before


def cut_off_at_every_object():
    """What a kill leaves is what a reader sees just before an upload."""
    seen = []

    def try_to_load(name):
        with pytest.raises(FileNotFoundError, match="was cut off" if seen else "config.json is missing"):
            jax_moe.load("gs://bucket/watched")
        seen.append(name)

    model = jax_moe.load(VERSION_1)
    with before_each_upload(try_to_load):
        jax_moe.save(model, "gs://bucket/watched")
    assert len(seen) == len(bucket.find("gs://bucket/watched")) + 1  # The claim is gone.
    assert_same(jax_moe.load("gs://bucket/watched"), model)


def a_failed_write_leaves_nothing():
    def fail(name):
        if name.startswith("model-00003"):
            raise OSError("the store is down")

    with before_each_upload(fail):
        assert main(["convert", str(VERSION_1), "gs://bucket/failed"]) == 1
    assert not contents("gs://bucket/failed")

    with pytest.raises(OSError, match="gs://absent/x"):
        jax_moe.save(jax_moe.load(VERSION_1), "gs://absent/x")


def an_object_that_is_lost_fails_the_write():
    def damage(name):
        if name == "tokenizer.json":
            bucket.pipe_file("bucket/damaged/model-00001-of-00005.safetensors", b"short")

    with before_each_upload(damage):
        assert main(["convert", str(VERSION_1), "gs://bucket/damaged"]) == 1
    assert not contents("gs://bucket/damaged")


def two_writers():
    with before_each_upload(lambda _: bucket.pipe_file("bucket/race/unfinished-other", b"claim")):
        assert main(["convert", str(VERSION_1), "gs://bucket/race"]) == 1
    assert contents("gs://bucket/race") == {"/unfinished-other": b"claim"}


def the_cache_follows_the_store():
    with mock.patch.object(StoreFolder, "download", side_effect=AssertionError):
        model = jax_moe.load("gs://bucket/watched")

    for name in bucket.find("gs://bucket/watched"):
        bucket.rm_file(name)
    model.norm.scale[...] *= 2
    jax_moe.save(model, "gs://bucket/watched")
    assert_same(jax_moe.load("gs://bucket/watched"), model)


def refused_as_a_folder_is():
    bucket.rm_file("bucket/[a] b/hf/model.safetensors.index.json")
    for name, refusal in [("pytorch_model.bin", "pickled weights"), ("adapter_config.json", "peft_type is missing")]:
        bucket.pipe_file(f"bucket/[a] b/hf/{name}", b"{}")
        with pytest.raises(ValueError, match=refusal):
            jax_moe.load("gs://bucket/[a] b/hf")


def replaced_while_it_is_read():
    assert main(["convert", str(VERSION_1), "gs://bucket/replaced"]) == 0
    checkpoint = Checkpoint("gs://bucket/replaced")

    shard = "bucket/replaced/model-00002-of-00005.safetensors"
    bucket.pipe_file(shard, bucket.cat_file(shard)[:-1] + b"x")
    with pytest.raises(OSError, match="changed while the checkpoint was read"):
        checkpoint.weights()


def an_adapter():
    model = jax_moe.load(VERSION_1)
    jax_moe.add_lora(model, rngs=nnx.Rngs(0))
    jax_moe.save_adapter(model, "gs://bucket/adapter")
    assert_same(jax_moe.load("gs://bucket/adapter"), model)


def on_a_mesh():
    mesh = jax_moe.distributed.initialize(f"127.0.0.1:{PORT}", 2, RANK)
    model = jax_moe.load(VERSION_1, mesh=mesh)
    jax_moe.save(model, "gs://bucket/mesh")
    assert_same(jax_moe.load("gs://bucket/mesh", mesh=mesh), model)


for check in sys.argv[4:]:
    globals()[check]()
    print(f"passed {check}", flush=True)
