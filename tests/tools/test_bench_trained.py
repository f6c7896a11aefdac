"""The trained checkpoint's packing and training, at a size for the CPU."""

import json

import numpy as np
import pytest
import torch
import transformers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import jax_moe
from jax_moe.cli import main
from jax_moe.tools.weights import trained
from tests.support.trained import held_out, logprobs_of, oracle_of

SIZES = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1, "num_local_experts": 4}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
TINY = trained.Schedule(trained.SCHEDULE.shape | SIZES | HEADS, steps=40, batch=8, length=32, learning_rate=1e-2)


def unpacked(blocks, scales):
    return convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales), dtype=torch.float32).numpy()


def test_packing_on_paper():
    matrix = np.zeros((1, 32, 3), np.float32)
    matrix[0, :4, 0] = 0.5, 1, 6, -6
    matrix[0, :4, 1] = 6.1, -12, 1.2, 2.6  # At the scale 2 these are nearest to 3, -6, 0.5 and 1.5.
    blocks, scales = trained.to_mxfp4(matrix)
    assert blocks[0, :, 0, :2].tolist() == [[0x21, 0xF7], [0xF5, 0x31], [0, 0]]
    assert scales[0, :2, 0].tolist() == [127, 128]


def test_transformers_unpacks_each_weight_to_the_nearest_value_that_its_group_can_hold():
    generator = np.random.default_rng(0)
    matrices = np.float32(generator.standard_normal((3, 96, 40)) * 10 ** generator.uniform(-4, 2, (3, 1, 40)))
    blocks, scales = trained.to_mxfp4(matrices)

    factors = np.exp2(scales - 127.0).repeat(32, axis=2).mT
    choices = factors[..., None] * np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()
    nearest = np.take_along_axis(choices, np.abs(choices - matrices[..., None]).argmin(-1, keepdims=True), -1)
    np.testing.assert_array_equal(unpacked(blocks, scales), nearest[..., 0])

    largest = np.abs(matrices / factors).reshape(3, 3, 32, 40).max(axis=2)
    assert largest.min() > 3 and largest.max() <= 6  # No scale clips, and the next smaller one would.


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trained, "SCHEDULE", TINY)
        assert main(["bench", "checkpoint", str(folder), "--shape=trained"]) == 0
    return folder


def test_transformers_reads_the_checkpoint_and_it_beats_the_frequencies_of_the_bytes(folder):
    ids = held_out(folder, count=64, length=33)
    want = logprobs_of(oracle_of(folder, torch.float32), ids)
    np.testing.assert_allclose(jax_moe.load(folder).logprobs(ids), want, atol=1e-4)

    targets = ids[:, 1:].ravel()
    frequencies = np.bincount(targets) / len(targets)
    assert want.mean() > np.log(frequencies[targets]).mean() + 0.2
    assert json.loads((folder / "config.json").read_text())["quantization_config"] == {"quant_method": "mxfp4"}


def test_a_tokens_id_is_its_byte(folder):
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    text = "".join(map(chr, range(0x180))) + "  \N{SNOWMAN}"
    assert tokenizer.encode(text) == list(text.encode())
    assert tokenizer.decode(list(text.encode())) == text


def test_a_folder_that_has_files_is_refused_and_keeps_them(folder, capsys):
    files = {path: path.read_bytes() for path in folder.iterdir()}
    assert main(["bench", "checkpoint", str(folder), "--shape=trained"]) == 1
    assert "is not empty" in capsys.readouterr().err
    assert files == {path: path.read_bytes() for path in folder.iterdir()}
