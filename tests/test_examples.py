import json
import runpy
import sys

import pytest

from tests.support.checkpoints import greedy_of
from tests.support.harmony import CALLING
from tests.support.processes import ROOT


@pytest.fixture
def example(monkeypatch, capsys):
    def run(name, *args):
        monkeypatch.setattr(sys, "argv", [name, *map(str, args)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_agent(example, harmony_server, script, library):
    prompts = script(CALLING, '<|channel|>final<|message|>{"city": "Zürich", "take_umbrella": false}<|return|>')
    assert example("agent.py", f"{harmony_server.url}/v1") == "Advice(city='Zürich', take_umbrella=False)\n"
    assert library.decode(prompts[1]).endswith("<|message|>clear<|end|><|start|>assistant")


def test_chat(example, narrow):
    assert "Q: Name three prime numbers.\nA: " in example("chat.py", narrow.dense)


def test_decode_loop(example, narrow):
    want = [greedy_of(narrow.oracle, prompt, 8) for prompt in ([11, 22, 33, 44], [55, 66])]
    assert json.loads(example("decode_loop.py", narrow.mxfp4)) == want


def test_lora(example, narrow, tmp_path):
    printed = dict(line.split(": ", 1) for line in example("lora.py", narrow.mxfp4, tmp_path / "out").splitlines())
    assert float(printed["held-out loss after"]) < 0.8 * float(printed["held-out loss before"])
    assert printed["before"] != printed["after"] == printed["restored"]


def test_own_model(example):
    first, last = map(float, example("own_model.py").removeprefix("loss: ").split(" -> "))
    assert last < first / 4


def test_torch_in_jit(example):
    # Factorials, and the digamma function at 1, 2 and 5.
    assert json.loads(example("torch_in_jit.py")) == [1, 1, 24, -0.5772, 0.4228, 1.5061]
