import json
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
import transformers
from flax import nnx
from safetensors.torch import load_file

import jax_moe
from jax_moe.checkpoint import convert as conversion
from jax_moe.cli import main
from jax_moe.tools.weights import seeded
from tests.support.checkpoints import edit_json, logits_of, tokens, write_granite
from tests.support.processes import ROOT, environment

IDS = tokens(1, 30)
VERSION_1 = ROOT / "tests/fixtures/version-1"


def stored(folder):
    tensors = {name: t for path in folder.glob("*.safetensors") for name, t in load_file(path).items()}
    return {name: (t.dtype, t.shape, t.view(torch.uint8).numpy().tobytes()) for name, t in tensors.items()}


def convert(source, target):
    assert main(["convert", str(source), str(target)]) == 0
    return target


@pytest.fixture
def sources(narrow, tmp_path):
    def make(name):
        if name == "bfloat16":
            seeded.write(tmp_path / name, "tiny")
        elif name == "granite":
            write_granite(tmp_path / name, tie_word_embeddings=True).bfloat16().save_pretrained(tmp_path / name)
        return getattr(narrow, name, tmp_path / name)

    return make


@pytest.mark.parametrize("name", ["dense", "mxfp4", "bfloat16", "granite"])
def test_to_orbax_and_back_is_bit_identical(sources, tmp_path, name):
    source = sources(name)
    back = convert(convert(source, tmp_path / "or bax"), tmp_path / "back")
    assert stored(back) == stored(source)
    assert json.loads((back / "config.json").read_text()) == json.loads((source / "config.json").read_text())
    ours, theirs = jax_moe.load(tmp_path / "or bax"), jax_moe.load(source)
    assert ours.tokenizer == theirs.tokenizer
    np.testing.assert_array_equal(ours(IDS), theirs(IDS))


def test_the_original_layout_comes_back_as_hugging_face(narrow, tmp_path):
    back = convert(convert(narrow.original, tmp_path / "orbax"), tmp_path / "back")
    assert stored(back) == stored(narrow.mxfp4)
    assert jax_moe.load(back).config == jax_moe.load(narrow.original).config


@pytest.mark.parametrize("name", ["dense", "granite"])
def test_a_live_model_is_restored_and_transformers_can_run_it(sources, tmp_path, name):
    model = jax_moe.load(sources(name))
    model.norm.scale[...] *= 1.5
    jax_moe.save(model, tmp_path / "saved")
    np.testing.assert_array_equal(jax_moe.load(tmp_path / "saved")(IDS), model(IDS))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(convert(tmp_path / "saved", tmp_path / "hf"))
    np.testing.assert_allclose(logits_of(theirs, IDS), model(IDS), atol=1e-4)


@pytest.mark.any_device
def test_packed_weights_are_saved_without_a_kernels_layout(narrow, tmp_path):
    model = jax_moe.load(narrow.mxfp4, "bfloat16")
    jax_moe.save(model, tmp_path / "saved")
    np.testing.assert_array_equal(jax_moe.load(tmp_path / "saved", "bfloat16")(IDS), model(IDS))
    conversion.convert(str(tmp_path / "saved"), tmp_path / "hf", None)
    ours, theirs = stored(tmp_path / "hf"), stored(narrow.mxfp4)
    assert all(ours[name] == theirs[name] for name in theirs if name.endswith(("blocks", "scales")))


def test_a_trained_tensor_that_granite_cannot_hold_is_not_dropped(sources, tmp_path):
    model = jax_moe.load(sources("granite"))
    model.blocks[1].attention.out.bias = nnx.Param(np.ones(64, np.float32))
    jax_moe.save(model, tmp_path / "saved")
    np.testing.assert_allclose(jax_moe.load(tmp_path / "saved")(IDS), model(IDS), atol=1e-5)
    with pytest.raises(ValueError, match=r"layers\.1\.out_bias was trained"):
        conversion.convert(str(tmp_path / "saved"), tmp_path / "hf", None)
    assert not list(tmp_path.glob("hf*"))


def test_orbax_itself_reads_what_is_written():
    import orbax.checkpoint as ocp

    layer = ocp.PyTreeCheckpointer().restore(VERSION_1 / "weights/layers.0")["layers"]["0"]
    assert layer["experts"]["down_blocks"].shape == (4, 32, 1, 16)


def test_version_1_still_opens():
    """The logits are those of `transformers`, for the checkpoint that this one was converted from."""
    model, want = jax_moe.load(VERSION_1), json.loads(VERSION_1.with_suffix(".json").read_text())
    assert model.tokenizer.encode(want["text"], whole_prompt=True) == want["ids"]
    np.testing.assert_allclose(model(np.array([want["ids"]]))[0, -1, :16], want["last_logits"], atol=1e-4)


def test_a_newer_version_and_a_damaged_checkpoint(tmp_path):
    folder = shutil.copytree(VERSION_1, tmp_path / "copy")
    largest = max((path for path in (folder / "weights/layers.1").rglob("d/*")), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:100])
    with pytest.raises(ValueError, match=r"layers\.1 is damaged or cut off"):
        jax_moe.load(folder)
    shutil.rmtree(folder / "weights/layers.1")
    with pytest.raises(ValueError, match=r"tensor layers\.1\.attention_norm is missing"):
        jax_moe.load(folder)
    edit_json(folder / "jax_moe.json", version=2)
    with pytest.raises(ValueError, match="format version 2 is newer than this release reads"):
        jax_moe.load(folder)


def test_an_existing_checkpoint_is_never_harmed(narrow, narrow_model, capsys):
    before = stored(narrow.mxfp4)
    assert main(["convert", str(narrow.dense), str(narrow.mxfp4)]) == 1
    assert "exists, and is never overwritten" in capsys.readouterr().err
    with pytest.raises(FileExistsError):
        jax_moe.save(narrow_model, narrow.mxfp4)
    assert stored(narrow.mxfp4) == before


def test_a_killed_conversion_leaves_nothing_that_loads(tiny, tmp_path):
    command = [sys.executable, "-m", "jax_moe", "convert", tiny.dense, tmp_path / "out"]
    with subprocess.Popen(command, env=environment()) as process:
        while process.poll() is None and not list(tmp_path.glob("*/weights/layers.0")):
            time.sleep(0.002)
        process.kill()
    (partial,) = tmp_path.iterdir()
    assert partial.name.startswith("out.partial-")
    with pytest.raises(FileNotFoundError, match=r"config\.json is missing"):
        jax_moe.load(partial)
    convert(tiny.dense, tmp_path / "out")
