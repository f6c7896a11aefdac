import json
import runpy
import sys

import pytest
from checkpoints import greedy_of
from processes import ROOT


@pytest.fixture
def example(monkeypatch, capsys):
    def run(name, *args):
        monkeypatch.setattr(sys, "argv", [name, *map(str, args)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_chat(example, narrow):
    assert "Q: Name three prime numbers.\nA: " in example("chat.py", narrow.dense)


def test_decode_loop(example, narrow):
    want = [greedy_of(narrow.oracle, prompt, 8) for prompt in ([11, 22, 33, 44], [55, 66])]
    assert json.loads(example("decode_loop.py", narrow.mxfp4)) == want
