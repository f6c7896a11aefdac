"""`peft` is the oracle for adapters, in both directions."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from safetensors.numpy import load_file, save_file

import jax_moe
from jax_moe.checkpoint.checksum import checksum, checksum_on_host
from jax_moe.checkpoint.reader import Checkpoint
from jax_moe.cli import main
from jax_moe.model.head import Head
from jax_moe.model.linear import Linear
from jax_moe.model.lora.low_rank import LowRank
from jax_moe.ops import dense
from jax_moe.ops.kernels import Kernels
from tests.support.adapters import EVERYWHERE, EXPERTS, adapter_gradients, assert_stored, read_adapter, write_adapter
from tests.support.checkpoints import edit_json, logits_of, tokens, write_granite
from tests.support.processes import ROOT

FIXTURES = ROOT / "tests/fixtures"
IDS = tokens(2, 20)
SETTINGS = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
BASE_HEAD = "base_model.model.lm_head.base_layer.weight"
PATTERNS = {
    "rank_pattern": {"k_proj": 2, r"1\..*\.down_proj": 3, "router.weight": 1},
    "alpha_pattern": {"gate_up_proj": 1, "lm_head.weight": 2},
}
VARIANTS = {
    "everything": EVERYWHERE,
    "two of attention, in one layer": {
        "target_modules": ["q_proj", "v_proj"],
        "layers_to_transform": [1],
        "target_parameters": None,
    },
    "gate_up alone": {"target_modules": [], "target_parameters": EXPERTS[:1]},
    "down alone": {"target_modules": [], "target_parameters": EXPERTS[1:]},
    "patterns, and rsLoRA": {
        "use_rslora": True,
        "target_parameters": [*EXPERTS[::-1], "router.weight", "lm_head.weight"],
        **PATTERNS,
    },
}


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    folder = tmp_path_factory.mktemp("granite")
    write_granite(folder, tie_word_embeddings=True)
    return folder


@pytest.fixture(params=["gpt_oss", "granite"])
def base(request, narrow, granite):
    return narrow.dense if request.param == "gpt_oss" else granite


@pytest.fixture(scope="module")
def stored(narrow, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    return folder, logits_of(write_adapter(narrow.dense, folder, **EVERYWHERE), IDS)


@pytest.fixture
def adapter(stored, tmp_path):
    return shutil.copytree(stored[0], tmp_path / "adapter")


def close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=5e-4)


def trained(model):
    random = np.random.default_rng(0)
    state = nnx.state(model, nnx.LoRAParam)
    nnx.update(model, jax.tree.map(lambda each: each + random.normal(0, 0.1, each.shape).astype(np.float32), state))
    return model


@pytest.mark.parametrize("variant", VARIANTS)
def test_pefts_adapter_loads_and_is_saved_again_as_it_was(base, tmp_path, variant):
    want = logits_of(write_adapter(base, tmp_path / "theirs", **VARIANTS[variant]), IDS)
    assert np.abs(jax_moe.load(base)(IDS) - want).max() > 0.005
    if variant == "gate_up alone":  # It is square in the small GPT-OSS, so its shapes do not show its orientation.
        edit_json(tmp_path / "theirs" / SETTINGS, lora_A_spans="inputs")

    model = jax_moe.load(tmp_path / "theirs")
    close(model(IDS), want)

    jax_moe.save_adapter(model, tmp_path / "ours")
    close(logits_of(read_adapter(base, tmp_path / "ours"), IDS), want)
    theirs = {name: each for name, each in load_file(tmp_path / "theirs" / WEIGHTS).items() if name != BASE_HEAD}
    np.testing.assert_equal(load_file(tmp_path / "ours" / WEIGHTS), theirs)


def test_scores_and_steps_have_the_routers_and_the_heads_adapters(narrow, stored):
    folder, logits = stored
    model = jax_moe.load(folder)
    close(model.step(IDS, model.init_cache(len(IDS), 64))[0], logits)

    theirs = read_adapter(narrow.dense, folder)(torch.tensor(IDS[:, :-1]).long(), output_router_logits=True)
    for ours, want in zip(model.score(IDS, output_router_logits=True).router_logits, theirs.router_logits, strict=True):
        close(ours, want.detach().reshape(ours.shape))


def test_a_lone_token_in_bfloat16_gets_the_heads_adapter_unrounded(monkeypatch):
    """It takes the product that a GPU takes."""
    monkeypatch.setattr(dense, "use_matvec", lambda x: True)
    random = np.random.default_rng(0)
    x, weight, a, b = (
        jnp.asarray(random.integers(-9, 9, shape), "bfloat16") for shape in [(1, 3), (5, 3), (3, 4), (4, 5)]
    )
    head = Head(Kernels(), Linear(weight), LowRank(a, b * 7, alpha=4))
    logits = head.for_decoding(x, np.array([[True, True, True, False]]))
    np.testing.assert_array_equal(
        logits, np.float32(x) @ (np.float32(weight).T + 7 * np.float32(a[:, :3]) @ np.float32(b[:3]))
    )


def test_the_head_that_peft_stores_beside_its_adapter_replaces_the_bases(base, tmp_path):
    """Granite's is tied, so its embedding changes too."""
    write_adapter(base, tmp_path, **EVERYWHERE)
    tensors = load_file(tmp_path / WEIGHTS)
    save_file(tensors | {BASE_HEAD: -tensors[BASE_HEAD]}, tmp_path / WEIGHTS)
    close(jax_moe.load(tmp_path)(IDS), logits_of(read_adapter(base, tmp_path), IDS))


def test_an_unchanged_head_is_known_in_bfloat16_too(granite, tmp_path):
    write_adapter(granite, tmp_path / "theirs", **EVERYWHERE)
    jax_moe.save_adapter(jax_moe.load(tmp_path / "theirs", dtype="bfloat16"), tmp_path / "ours")
    assert not [name for name in load_file(tmp_path / "ours" / WEIGHTS) if "lora_" not in name]


@pytest.mark.parametrize("rows", [3, 1025])
def test_the_host_and_the_device_agree_on_a_checksum(rows):
    values = np.random.default_rng(0).normal(size=(rows, 1024)).astype(np.float32)
    assert checksum_on_host(np.array_split(values, 3), values.size) == checksum(jax.device_put(values))


def test_a_released_adapter_still_opens(monkeypatch):
    """The values are those of the release that wrote it. Files of results store the fingerprint."""
    monkeypatch.chdir(FIXTURES)  # The adapter names its base by a relative path.
    want = json.loads((FIXTURES / "version-1-adapter.json").read_text())

    for model in (jax_moe.load("version-1-adapter"), jax_moe.load("version-1", adapter="version-1-adapter")):
        close(model([want["ids"]])[0, -1, :16], want["last_logits"])
        close(model.logprobs([want["ids"]])[0], want["logprobs"])
    assert Checkpoint("version-1-adapter").fingerprint() == want["fingerprint"]


def test_gradients_are_pefts(base, narrow, tmp_path):
    want = adapter_gradients(write_adapter(base, tmp_path / "theirs", **EVERYWHERE), IDS)

    # The gradients go through `save_adapter`, to get PEFT's names and order.
    model = jax_moe.load(narrow.mxfp4 if base == narrow.dense else base, adapter=tmp_path / "theirs")
    gradients = nnx.grad(lambda model: model.logprobs(IDS).sum(), argnums=nnx.DiffState(0, nnx.LoRAParam))(model)
    nnx.update(model, gradients)
    jax_moe.save_adapter(model, tmp_path / "gradients")
    assert_stored(tmp_path / "gradients", want)


def test_new_adapters_change_nothing_and_peft_reads_them_once_trained(base, tmp_path):
    model = jax_moe.load(base)
    before = model(IDS)
    jax_moe.add_lora(model, rank=4, alpha=6, targets=("attention", "experts", "router", "head"), rngs=nnx.Rngs(0))
    close(model(IDS), before)

    jax_moe.save_adapter(trained(model), tmp_path / "adapter")
    assert np.abs(model(IDS) - before).max() > 0.005
    close(model(IDS), logits_of(read_adapter(base, tmp_path / "adapter"), IDS))
    np.testing.assert_array_equal(jax_moe.load(tmp_path / "adapter")(IDS), model(IDS))


def test_save_merges_adapters_into_dense_experts_and_keeps_the_model(base, tmp_path):
    want = logits_of(write_adapter(base, tmp_path / "adapter", **EVERYWHERE), IDS)
    model = jax_moe.load(tmp_path / "adapter")
    jax_moe.save(model, tmp_path / "merged")
    close(jax_moe.load(tmp_path / "merged")(IDS), want)
    close(model(IDS), want)


def test_packed_experts_merge_when_dequantized(narrow, stored, tmp_path):
    folder, want = stored
    jax_moe.save(jax_moe.load(narrow.mxfp4, adapter=folder, dequantize=True), tmp_path / "merged")
    assert not (tmp_path / "merged" / SETTINGS).exists()
    close(jax_moe.load(tmp_path / "merged")(IDS), want)


def test_dequantized_experts_are_the_parameters_of_a_dense_checkpoint(narrow, narrow_model):
    ours = nnx.state(jax_moe.load(narrow.mxfp4, dequantize=True), nnx.Param)
    jax.tree.map(np.testing.assert_array_equal, ours, nnx.state(narrow_model, nnx.Param))


def test_a_folder_with_a_model_and_an_adapter_is_adapted(narrow, stored, adapter):
    shutil.copytree(narrow.dense, adapter, dirs_exist_ok=True)
    edit_json(adapter / SETTINGS, base_model_name_or_path="/moved")
    close(jax_moe.load(adapter)(IDS), stored[1])


def test_a_base_that_has_moved_is_named_with_the_way_out(narrow, stored, adapter):
    edit_json(adapter / SETTINGS, base_model_name_or_path="/moved")
    with pytest.raises(FileNotFoundError, match=r"base model .* /moved: no such folder.* load\(base, adapter="):
        jax_moe.load(adapter)
    close(jax_moe.load(narrow.dense, adapter=adapter)(IDS), stored[1])


@pytest.mark.parametrize(
    ("changes", "refusal"),
    [
        ({"use_dora": True}, "use_dora is not supported"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save lists lm_head, but .* lacks its weight"),
        ({"bias": "all"}, "bias 'all' is not supported"),
        ({"init_lora_weights": "pissa"}, "'pissa' is not supported"),
        ({"peft_type": "IA3"}, "'IA3' is not supported"),
        ({"r": 8}, r"has shape \[4, 128\], but the config implies \[8, 128\]"),
        ({"r": 512}, "r must be from 1 to 256"),
        ({"rank_pattern": {"(": 4}}, "not a regular expression"),
        ({"base_model_name_or_path": None}, "names no base model"),
    ],
)
def test_a_setting_that_we_lack_is_refused_by_name(adapter, changes, refusal):
    edit_json(adapter / SETTINGS, **changes)
    with pytest.raises(ValueError, match=refusal):
        jax_moe.load(adapter)


def test_no_tensor_is_ignored(narrow, adapter, granite, tmp_path):
    write_adapter(narrow.dense, tmp_path / "table", target_modules=["q_proj", "embed_tokens"], target_parameters=None)
    with pytest.raises(ValueError, match=r"it has base_model\.model\.model\.embed_tokens"):
        jax_moe.load(tmp_path / "table")
    with pytest.raises(ValueError, match="only adapters on this model's attention, experts, router and head"):
        jax_moe.load(granite, adapter=adapter)

    save_file({name: each * np.nan for name, each in load_file(adapter / WEIGHTS).items()}, adapter / WEIGHTS)
    with pytest.raises(ValueError, match="not finite"):
        jax_moe.load(adapter)

    (adapter / WEIGHTS).rename(adapter / "adapter_model.bin")
    with pytest.raises(FileNotFoundError, match="pickled weights are never read"):
        jax_moe.load(adapter)


def test_commands_do_not_take_an_adapter_for_its_base(narrow, adapter, capsys):
    assert Checkpoint(adapter).fingerprint() != Checkpoint(narrow.dense).fingerprint()
    assert main(["parity", "--model", str(adapter)]) == 1
    assert "PEFT adapter" in capsys.readouterr().err


def test_the_saved_base_is_found_from_any_folder(narrow, tmp_path, monkeypatch):
    monkeypatch.chdir(narrow.dense.parent)
    model = jax_moe.load(narrow.dense.name)
    jax_moe.add_lora(model, targets=["attention"], rngs=nnx.Rngs(0))
    jax_moe.save_adapter(model, tmp_path / "adapter")
    assert json.loads((tmp_path / "adapter" / SETTINGS).read_text())["base_model_name_or_path"] == str(narrow.dense)


def test_misuse_is_named(narrow, adapter, tmp_path):
    model = jax_moe.load(narrow.dense)
    with pytest.raises(ValueError, match="no adapters"):
        jax_moe.save_adapter(model, tmp_path / "none")
    for arguments in ({"rank": 0}, {"rank": 257}, {"alpha": 0}, {"targets": ["embedding"]}, {"targets": "attention"}):
        with pytest.raises(ValueError, match=f"{next(iter(arguments))} must be"):
            jax_moe.add_lora(model, **arguments, rngs=nnx.Rngs(0))

    jax_moe.add_lora(model, targets=["experts"], rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="adapters on those targets already"):
        jax_moe.add_lora(model, rngs=nnx.Rngs(0))

    model.head = nnx.LoRA(128, 2, 261, base_module=model.head, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"has an nnx\.LoRA"):
        jax_moe.save_adapter(model, tmp_path / "some")

    with pytest.raises(FileNotFoundError, match="is not a PEFT adapter"):
        jax_moe.load(narrow.dense, adapter=narrow.dense)
    with pytest.raises(ValueError, match="holds an adapter already"):
        jax_moe.load(adapter, adapter=adapter)
