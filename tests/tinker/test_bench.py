import json

import pytest

from jax_moe import cli
from jax_moe.tools.bench.training.cases import TRAINING_CASES, TrainingCase


@pytest.mark.slow
def test_the_step_through_the_sdk_has_the_loss_of_the_direct_one(narrow, monkeypatch, capsys):
    monkeypatch.setitem(TRAINING_CASES, "lora-packed", TrainingCase("lora-packed", (13, 5, 22)))
    words = "bench tinker --rollouts 11 --prompt-tokens 5 --new-tokens 4 --json --model"
    assert cli.main([*words.split(), str(narrow.mxfp4)]) == 0

    _, direct, step, loop = map(json.loads, capsys.readouterr().out.splitlines())
    assert step["loss"] == pytest.approx(direct["loss"], abs=1e-3)
    assert step["direct_ms"] == direct["jax_moe_ms"]
    assert loop["rollouts"] == 11 and loop["logprob_gap"] < 1e-4
