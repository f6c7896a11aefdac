import io
import json
import pickle
import time

import huggingface_hub
import numpy as np
import pytest
import tokenizers
import torch
from safetensors.torch import load_file, save_file

import jax_moe
from jax_moe.checkpoint.formats import tensors
from jax_moe.checkpoint.reader import Checkpoint
from jax_moe.checkpoint.storage.hub_progress import DownloadBar
from jax_moe.tools.weights import seeded
from tests.support.checkpoints import copy, edit_json, logits_of, tokens

INDEX = "model.safetensors.index.json"
SINKS = "model.layers.1.self_attn.sinks"


def refused(folder, message, **options):
    with pytest.raises((ValueError, OSError), match=message) as caught:
        jax_moe.load(folder, **options)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (None, f"tensor {SINKS} is missing"),
        (torch.zeros(5), rf"model.safetensors: tensor {SINKS} has shape \[5\], but the config implies \[4\]"),
        (torch.zeros(4, dtype=torch.int8), f"tensor {SINKS} is I8, not BF16"),
    ],
)
def test_a_bad_tensor(narrow, tmp_path, tensor, message):
    path = copy(narrow.mxfp4, tmp_path / "m") / "model.safetensors"
    save_file({name: value for name, value in (load_file(path) | {SINKS: tensor}).items() if value is not None}, path)
    refused(path.parent, message)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:-10]), "is cut off"),
        (lambda path: path.write_bytes(b""), "is cut off"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "is a Git LFS pointer"),
    ],
)
def test_a_bad_shard(narrow, tmp_path, damage, message):
    shard = max(copy(narrow.dense, tmp_path / "m").glob("*.safetensors"))
    damage(shard)
    refused(shard.parent, f"{shard.name} {message}")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "llama"}, "architecture 'llama' is not supported"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantisation 'awq' is not supported"),
        ({"rope_parameters": {"rope_type": "llama3", "rope_theta": 5}}, "RoPE type 'llama3'"),
        ({"rms_norm_eps": 10**400}, "rms_norm_eps must be a number"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "128"}, "hidden_size cannot be '128'"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers must be from 1 to 1024"),
        ({"layer_types": ["full_attention"]}, "layer_types must name"),
        ({"num_key_value_heads": 3}, "4 query heads do not divide"),
    ],
)
def test_a_bad_config(narrow, tmp_path, changes, message):
    refused(copy(narrow.dense, tmp_path / "m", **changes), f"config.json: {message}")


def test_bad_sources_and_options(narrow, tmp_path):
    refused(tmp_path / "absent", "no such folder")
    refused(tmp_path, "config.json is missing")
    refused(narrow.dense / "config.json", "is a file")
    refused(narrow.dense, "bfloat16 or float32, not float16", dtype="float16")
    refused(narrow.dense, "needs an NVIDIA GPU", backend="ogs")
    (tmp_path / "config.json").write_text("{")
    refused(tmp_path, "config.json: not valid JSON")


def test_an_index_cannot_leave_its_folder(narrow, tmp_path):
    folder = copy(narrow.dense, tmp_path / "m")
    edit_json(folder / INDEX, weight_map={SINKS: "../model.safetensors"})
    refused(folder, "not a file of its own folder")


def test_nothing_is_unpickled_and_no_code_runs(narrow, tmp_path):
    folder = copy(narrow.mxfp4, tmp_path / "m", auto_map={"AutoModel": "custom.Model"})
    (folder / "custom.py").write_text("raise SystemExit('ran')")
    jax_moe.load(folder)
    (folder / "model.safetensors").unlink()
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps({}))
    refused(folder, "pickled weights are never read")


def test_links_spaces_a_windows_config_and_small_slabs(narrow, tmp_path, monkeypatch):
    folder = tmp_path / "my model"
    folder.mkdir()
    for path in narrow.dense.glob("model*"):
        (folder / path.name).symlink_to(path)
    (folder / "config.json").write_text((narrow.dense / "config.json").read_text(), "utf-8-sig", newline="\r\n")
    monkeypatch.setattr(tensors, "SLAB_SIZE", 20_000)
    ids = tokens(1, 20)
    np.testing.assert_allclose(jax_moe.load(folder)(ids), logits_of(narrow.oracle, ids), atol=1e-4)


def test_a_hub_id_fetches_one_layout_and_the_weights_last(narrow, monkeypatch):
    files = ["config.json", "chat_template.jinja", "model.safetensors", "original/model.safetensors", "metal/model.bin"]
    fetched = []

    def download(hub_id, revision, tqdm_class, **patterns):
        fetched.append(list(huggingface_hub.utils.filter_repo_objects(files, **patterns)))
        return narrow.mxfp4

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    jax_moe.load("openai/gpt-oss-20b")
    assert fetched == [["config.json", "chat_template.jinja"], ["model.safetensors"]]


@pytest.mark.parametrize(("name", "seconds", "is_shown"), [("", 5, True), ("", -60, False), (".transfer", 5, False)])
def test_only_a_long_download_shows_a_bar_and_only_one(name, seconds, is_shown):
    screen = io.StringIO()
    bar = DownloadBar(name=f"huggingface_hub.snapshot_download{name}", desc="Reconstructing", total=2, file=screen)
    bar.start_t = time.time() - seconds
    bar.refresh()
    bar.set_description("Reconstruction complete")

    assert bar.disable  # It is closed.
    assert screen.getvalue().startswith("\rDownloading: ") == is_shown
    assert "Reconstruct" not in screen.getvalue()


def test_a_revision_reaches_the_hub_and_a_folder_has_none(narrow, monkeypatch):
    revisions = []

    def download(hub_id, revision, **patterns):
        revisions.append(revision)
        return narrow.mxfp4

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    jax_moe.LLM("openai/gpt-oss-20b", revision="v2", max_model_len=64)
    assert revisions == ["v2", narrow.mxfp4.name]  # The weights come from the commit that the config came from.
    with pytest.raises(ValueError, match="only a hub model has revisions"):
        jax_moe.load(narrow.mxfp4, revision="v2")


def test_harmony_stops_even_with_an_old_generation_config(narrow, tmp_path):
    folder = copy(narrow.dense, tmp_path / "m", vocab_size=201088, eos_token_id=200002)
    edit_json(folder / "generation_config.json", eos_token_id=[200002, 199999])
    assert Checkpoint(folder).tokenizer.stop_ids == {199999, 200002, 200012}


@pytest.mark.parametrize(
    ("vocabulary", "stop_ids"),
    [
        ({"<|start|>": 200006, "<|message|>": 200008, "<|call|>": 200012}, {199999, 200002, 200012}),
        (None, {199999, 200002, 200012}),
        ({"<|start|>": 1, "<|message|>": 2, "word": 200012}, {200002}),
    ],
    ids=["harmony", "no tokenizer", "other tokens"],
)
def test_harmony_stops_with_a_resized_vocabulary(narrow, tmp_path, vocabulary, stop_ids):
    folder = copy(narrow.dense, tmp_path / "m", vocab_size=200019, eos_token_id=200002)
    edit_json(folder / "generation_config.json", eos_token_id=200002)
    (folder / "tokenizer.json").unlink()
    if vocabulary:
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary))
        tokenizer.add_special_tokens(["<|start|>", "<|message|>"])
        (folder / "tokenizer.json").write_text(tokenizer.to_str())
    assert Checkpoint(folder).tokenizer.stop_ids == stop_ids


def test_a_seeded_checkpoint_is_in_the_published_format_and_says_so(tmp_path, caplog):
    import transformers

    seeded.write(tmp_path, "tiny")
    unpack, ids = transformers.Mxfp4Config(dequantize=True), tokens(1, 140)
    oracle = transformers.GptOssForCausalLM.from_pretrained(tmp_path, dtype=torch.float32, quantization_config=unpack)
    np.testing.assert_allclose(jax_moe.load(tmp_path)(ids), logits_of(torch.nn.Module.float(oracle), ids), atol=1e-4)
    assert "has seeded weights" in caplog.text
    assert "model.layers.0.mlp.experts.down_proj_blocks" in json.loads((tmp_path / INDEX).read_text())["weight_map"]
    with pytest.raises(ValueError, match="is not empty"):
        seeded.write(tmp_path, "tiny")
