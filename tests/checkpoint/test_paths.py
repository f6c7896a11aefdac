"""Where a checkpoint can be written, and what a write leaves on the disk."""

import os
import stat

import numpy as np
import pytest

import jax_moe
from jax_moe.cli import main
from tests.support.checkpoints import tokens
from tests.support.processes import ROOT, python

VERSION_1 = ROOT / "tests/fixtures/version-1"
IDS = tokens(1, 5)


@pytest.fixture(scope="module")
def small():
    return jax_moe.load(VERSION_1)


@pytest.fixture
def home(tmp_path, monkeypatch):
    """It is `~`. The working directory is `work` inside it, where `link` leads to `deep/er`."""
    (tmp_path / "deep/er").mkdir(parents=True)
    (tmp_path / "work").mkdir()
    (tmp_path / "work/link").symlink_to(tmp_path / "deep/er")
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize(
    ("path", "place"),
    [
        ("runs/[a]/ck", "work/runs/[a]/ck"),
        ("lr=1:2 **?{a,b}#%41é/", "work/lr=1:2 **?{a,b}#%41é"),
        ("../ck", "ck"),
        ("link/../ck", "deep/ck"),
        ("~/ck", "ck"),
    ],
)
def test_a_path_means_what_it_means_to_the_shell(small, home, path, place):
    jax_moe.save(small, path)
    assert (home / place / "config.json").is_file()
    np.testing.assert_array_equal(jax_moe.load(path)(IDS), small(IDS))


def test_a_mount_point_is_refused_before_any_work(small, home, monkeypatch):
    monkeypatch.setattr(os.path, "ismount", lambda path: path == home / "deep/er")
    with pytest.raises(ValueError, match="name a new folder inside it"):
        jax_moe.save(small, "link")


@pytest.mark.parametrize(("to", "umask"), [("safetensors", 0o022), ("orbax", 0o002), ("safetensors", 0o077)])
def test_files_follow_the_umask(home, to, umask):
    before = os.umask(umask)
    try:
        assert main(["convert", str(VERSION_1), "[a]/ck", "--to", to]) == 0
    finally:
        os.umask(before)

    jax_moe.load("[a]/ck")
    for path in (home / "work/[a]").rglob("*"):
        assert stat.S_IMODE(path.stat().st_mode) == (0o777 if path.is_dir() else 0o666) & ~umask, path


def test_a_full_disk_is_one_line_and_leaves_nothing(narrow, tmp_path):
    """A limit on the size of files makes the same writes fail."""
    code = """
import resource, sys
from jax_moe.cli import main
sys.dont_write_bytecode = True
source, target = sys.argv[1:]
for to, limit in [("orbax", 200_000), ("orbax", 50), ("safetensors", 200_000)]:
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    assert main(["convert", source, target, "--to", to]) == 1
"""
    result = python("-c", code, narrow.dense, tmp_path / "runs/ck", TMPDIR=str(tmp_path))
    assert result.returncode == 0, result.stderr
    assert result.stderr == 3 * f"jax-moe: error: cannot write {tmp_path}/runs/ck: File too large\n"
    assert not list(tmp_path.iterdir())
