"""Checkpoints in an object store: the real client of Google Cloud Storage, against an emulator on loopback."""

import json
import sys
from pathlib import Path
from unittest import mock

import pytest
from gcp_storage_emulator import server

from jax_moe.cli import main
from tests.support.processes import ROOT, free_port, job

VERSION_1 = ROOT / "tests/fixtures/version-1"
ALONE = [
    "every_byte_survives",
    "round_trip",
    "never_overwritten",
    "cut_off_at_every_object",
    "a_failed_write_leaves_nothing",
    "an_object_that_is_lost_fails_the_write",
    "two_writers",
    "replaced_while_it_is_read",
    "the_cache_follows_the_store",
    "refused_as_a_folder_is",
    "an_adapter",
]

# Without these, gcsfs asks the cloud's metadata server where it runs, and Google about the bucket.
ONLY_THE_EMULATOR = {
    "GCSFS_NO_TELEMETRY": "true",
    "NO_GCE_CHECK": "true",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    "FSSPEC_GS": json.dumps({"token": "anon"}),
}


class UploadParser(server.BytesParser):
    """gcsfs ends an upload with LF, so the emulator's parser would drop a file's last byte if that is CR."""

    def parsebytes(self, text):
        body, _, boundary = text.rpartition(b"\n")
        return super().parsebytes(body + b"\r\n" + boundary)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stores")
    (folder / "scratch").mkdir()
    return folder


@pytest.fixture(scope="module")
def logs(folder):
    """Of one process, and then of the two ranks of a job."""
    store_port = free_port()
    job_port = free_port()
    variables = ONLY_THE_EMULATOR | {
        "STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{store_port}",
        "XDG_CACHE_HOME": str(folder / "cache"),
        "TMPDIR": str(folder / "scratch"),
    }

    with (
        mock.patch.object(server, "BytesParser", UploadParser),
        server.create_server("127.0.0.1", store_port, in_memory=True, default_bucket="bucket"),
    ):
        command = ["-m", "tests.support.store_main", job_port]
        _, alone = job(1, lambda rank: [*command, rank, folder, *ALONE], lambda _: variables)
        _, ranks = job(2, lambda rank: [*command, rank, folder, "on_a_mesh"], lambda _: variables)
    return alone + ranks


@pytest.mark.parametrize("check", ALONE)
def test_one_process(logs, check):
    assert f"passed {check}\n" in logs[0], logs[0][-3000:]


def test_two_ranks_save_and_restore(logs):
    assert all("passed on_a_mesh\n" in log for log in logs[1:]), logs[1][-3000:] + logs[2][-3000:]


def test_no_temporary_folder_is_left(logs, folder):
    assert not list((folder / "scratch").glob("jax-moe-*"))


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("hdfs://127.0.0.1/x", "the scheme hdfs:// is not supported"),
        ("file:///x", "the scheme file:// is not supported"),
        ("s3://bucket/x", "s3:// needs a package: pip install s3fs"),
        ("az://bucket/x", "az:// needs a package: pip install adlfs"),
        ("gs://", "must name a bucket"),
        ("gs://bucket/../x", "no part of it may be"),
        (Path("gs://bucket/x"), "give the string 'gs://bucket/x'"),
    ],
    ids=str,
)
def test_a_url_that_cannot_work_is_refused_by_name(url, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for package in ("gcsfs", "s3fs", "adlfs"):  # As if they were not installed, so no client can be made.
        monkeypatch.setitem(sys.modules, package, None)

    for source, target in [(VERSION_1, url), (url, "local")]:
        assert main(["convert", str(source), str(target)]) == 1
        assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
