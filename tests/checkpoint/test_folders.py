"""`transformers` is the oracle for what a folder means: we compute its logits, or refuse the folder and say why."""

import json
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import jax_moe
from jax_moe.cli import main
from tests.support.checkpoints import edit_json, logits_of, tokens, write_gpt_oss, write_granite

IDS = tokens(1, 24)
INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


class Edit(NamedTuple):
    apply: Callable[[Path], None]
    refusal: str | None = None  # What we say, if we do not load the result.


def weight_files(folder):
    return [folder / SINGLE] if (folder / SINGLE).exists() else sorted(folder.glob("*.safetensors"))


def weights_of(folder):
    return {name: tensor.clone() for path in weight_files(folder) for name, tensor in load_file(path).items()}


def trained(tensors):
    return {name: tensor * 1.1 for name, tensor in tensors.items()}


def config(drop=(), **changes):
    return lambda folder: edit_json(folder / "config.json", drop, **changes)


def rope(drop=(), **changes):
    """Change the RoPE settings under whichever name the config has them."""

    def apply(folder):
        values = json.loads((folder / "config.json").read_text())
        name = "rope_scaling" if values.get("rope_scaling") else "rope_parameters"
        section = (values.get(name) or {}) | YARN | changes
        edit_json(folder / "config.json", **{name: {key: section[key] for key in section if key not in drop}})

    return apply


def tensors(change, **config_changes):
    """Save the changed tensors as one file, in place of the old ones."""

    def apply(folder):
        changed = change(weights_of(folder))
        for path in folder.glob("model*"):
            path.unlink()
        save_file(changed, folder / SINGLE, {"format": "pt"})
        edit_json(folder / "config.json", **config_changes)

    return apply


def one_table(name):
    def change(weights):
        table = weights.pop(EMBEDDING, None)
        head = weights.pop(HEAD, None)
        return weights | {name: head if table is None else table}

    return change


def with_another_head(weights):
    weights = one_table(EMBEDDING)(weights)
    return weights | {HEAD: weights[EMBEDDING].flip(0) / 8}


def one_file_over_shards(folder):
    save_file(trained(weights_of(folder)), folder / SINGLE, {"format": "pt"})


def one_file_beside_an_old_index(folder):
    one_file_over_shards(folder)
    for shard in folder.glob("model-*.safetensors"):
        shard.unlink()


def stray_safetensors(folder):
    one_file_over_shards(folder)
    save_file(trained(weights_of(folder)), folder / "model_ema.safetensors", {"format": "pt"})
    (folder / INDEX).unlink(missing_ok=True)


def weights_named_in_the_config(folder):
    save_file(trained(weights_of(folder)), folder / "tuned.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", transformers_weights="tuned.safetensors")


def pickle_over_shards(folder):
    torch.save(trained(weights_of(folder)), folder / "pytorch_model.bin")
    (folder / INDEX).unlink(missing_ok=True)
    (folder / SINGLE).unlink(missing_ok=True)


def trainer_files(folder):
    (folder / "checkpoint-10").mkdir()
    save_file(trained(weights_of(folder)), folder / "checkpoint-10" / SINGLE, {"format": "pt"})
    (folder / "training_args.bin").write_bytes(b"")
    (folder / "trainer_state.json").write_text("{}")


def older_spelling(folder):
    values = json.loads((folder / "config.json").read_text())
    scaling = dict(values.get("rope_parameters") or YARN)
    theta = scaling.pop("rope_theta", 20000.0)
    edit_json(folder / "config.json", ["rope_parameters"], rope_scaling=scaling, rope_theta=theta)


def renamed(old, new):
    return tensors(lambda weights: {name.replace(old, new, 1): tensor for name, tensor in weights.items()})


EDITS = {
    "one file saved over shards": Edit(one_file_over_shards),
    "one file beside an old index": Edit(one_file_beside_an_old_index),
    "a stray safetensors file": Edit(stray_safetensors),
    "weights named in the config": Edit(weights_named_in_the_config),
    "a trainer's files": Edit(trainer_files),
    "a pickle saved over shards": Edit(pickle_over_shards, "pickled weights are never read"),
    "tied, with another head stored": Edit(tensors(with_another_head, tie_word_embeddings=True)),
    "tied, with only the embedding stored": Edit(tensors(one_table(EMBEDDING), tie_word_embeddings=True)),
    "tied, with only the head stored": Edit(tensors(one_table(HEAD), tie_word_embeddings=True)),
    "untied, with no head": Edit(tensors(one_table(EMBEDDING), tie_word_embeddings=False), f"{HEAD} is missing"),
    "a value head": Edit(tensors(lambda weights: weights | {"v_head.summary.weight": torch.ones(1, 32)})),
    "half precision": Edit(tensors(lambda weights: {name: tensor.half() for name, tensor in weights.items()})),
    "a compiled module's names": Edit(renamed("model.", "_orig_mod.model."), "is missing"),
    "an unmerged adapter's names": Edit(renamed("q_proj.", "q_proj.base_layer."), "q_proj.weight is missing"),
    "the older spelling of RoPE": Edit(older_spelling),
    "rope_scaling added": Edit(config(rope_scaling=YARN)),
    "rope_scaling null": Edit(config(["rope_parameters"], rope_scaling=None), "empty rope_scaling"),
    "no RoPE settings": Edit(config(["rope_parameters", "rope_scaling"])),
    "rope_parameters empty": Edit(config(rope_parameters={})),
    "rope_theta added": Edit(config(rope_theta=5000.0)),
    "an original length at the top": Edit(config(original_max_position_embeddings=64)),
    "no original length": Edit(rope(["original_max_position_embeddings"])),
    "type for rope_type": Edit(rope(["rope_type"], type="yarn")),
    "truncate null": Edit(rope(truncate=None)),
    "no truncate": Edit(rope(["truncate"])),
    "an attention factor": Edit(rope(attention_factor=1.5)),
    "linear RoPE": Edit(rope(rope_type="linear"), "RoPE type 'linear'"),
    "RoPE for each kind of layer": Edit(config(rope_parameters={"full_attention": YARN}), "for each kind of layer"),
    "a partial rotary factor at the top": Edit(config(partial_rotary_factor=0.5), "partial_rotary_factor"),
    "top-k changed": Edit(config(num_experts_per_tok=1, experts_per_token=4)),
    "top-k in OpenAI's spelling": Edit(config(["num_experts_per_tok"], experts_per_token=1), "num_experts_per_tok"),
    "no layer types": Edit(config(["layer_types"])),
    "bidirectional attention": Edit(config(is_causal=False), "is_causal"),
    "settings for each layer": Edit(config(per_layer_config={"1": {"rms_norm_eps": 0.5}}), "per_layer_config"),
    "a config for each version": Edit(config(configuration_files=["config.5.0.0.json"]), "configuration_files"),
}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    """Two sharded folders."""
    folder = tmp_path_factory.mktemp("bases")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16, "num_local_experts": 4}
    gpt_oss = write_gpt_oss(folder, num_hidden_layers=2, sliding_window=6, **sizes).oracle
    gpt_oss.save_pretrained(folder / "gpt_oss", max_shard_size="100KB")

    granite = write_granite(folder / "whole", tie_word_embeddings=True)
    granite.config.rope_parameters["rope_theta"] = 1.5e6
    granite.save_pretrained(folder / "granite", max_shard_size="100KB")
    return folder


def logits_in_transformers(folder):
    options = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not report["missing_keys"]
    return logits_of(model, IDS)


def edited(base, parent, names):
    folder = shutil.copytree(base, parent / "edited")
    for name in names:
        EDITS[name].apply(folder)
    return folder


@pytest.mark.parametrize("name", EDITS)
def test_one_edit(bases, tmp_path, name):
    folder = edited(bases / "gpt_oss", tmp_path, [name])
    if EDITS[name].refusal:
        with pytest.raises((ValueError, OSError), match=EDITS[name].refusal):
            jax_moe.load(folder)
    else:
        np.testing.assert_allclose(jax_moe.load(folder)(IDS), logits_in_transformers(folder), atol=2e-4)


HARMLESS = [name for name, edit in EDITS.items() if edit.refusal is None]


@settings(max_examples=25)
@given(
    base=st.sampled_from(["gpt_oss", "granite"]),
    first=st.lists(st.sampled_from(HARMLESS), min_size=1, max_size=4, unique=True),
    last=st.sampled_from(list(EDITS)),
)
def test_several_edits(bases, base, first, last):
    with tempfile.TemporaryDirectory() as parent:
        folder = edited(bases / base, Path(parent), dict.fromkeys([*first, last]))
        try:
            ours = jax_moe.load(folder)(IDS)
        except (ValueError, OSError) as error:
            assert EDITS[last].refusal and re.search(EDITS[last].refusal, str(error))
        else:
            np.testing.assert_allclose(ours, logits_in_transformers(folder), atol=2e-4)


def test_a_theta_that_rope_scaling_overrides_is_pointed_out(bases, tmp_path, caplog):
    folder = edited(bases / "granite", tmp_path, ["rope_scaling added"])
    np.testing.assert_allclose(jax_moe.load(folder)(IDS), logits_in_transformers(folder), atol=2e-4)
    assert "rope_theta is 10000 and not 1500000" in caplog.text


@pytest.mark.parametrize("name", ["tied, with another head stored", "weights named in the config"])
@pytest.mark.parametrize("base", ["gpt_oss", "granite"])
def test_a_folder_means_the_same_after_a_round_trip(bases, tmp_path, base, name):
    folder = edited(bases / base, tmp_path, [name])
    assert main(["convert", str(folder), str(tmp_path / "orbax")]) == 0
    assert main(["convert", str(tmp_path / "orbax"), str(tmp_path / "back")]) == 0

    want = logits_in_transformers(folder)
    np.testing.assert_allclose(jax_moe.load(tmp_path / "orbax")(IDS), want, atol=2e-4)
    np.testing.assert_array_equal(logits_in_transformers(tmp_path / "back"), want)
