"""The example for Tunix, with Tunix itself. It is no dependency of ours, so these run only where it is installed."""

import runpy

import numpy as np
import pytest

from tests.support.checkpoints import logits_of, tokens
from tests.support.processes import ROOT

utils = pytest.importorskip("tunix.sft.utils")
EXAMPLE = runpy.run_path(str(ROOT / "examples/with_tunix.py"))


def test_padding_on_either_side(narrow, narrow_model):
    ids = tokens(2, 12)
    is_token = np.array([np.arange(12) < 9, np.arange(12) >= 3])
    positions, mask = utils.build_positions_from_mask(is_token), utils.make_causal_attn_mask(is_token)

    logits, _ = EXAMPLE["TunixModel"](narrow_model)(ids, positions, None, mask)
    want = logits_of(narrow.oracle, ids[is_token].reshape(2, 9))
    np.testing.assert_allclose(logits[is_token].reshape(want.shape), want, atol=1e-4)


def test_it_trains(narrow, tmp_path, capsys):
    EXAMPLE["main"](narrow.mxfp4, ROOT / "examples/orders.jsonl", tmp_path / "adapter")
    printed = dict(line.split(": ") for line in capsys.readouterr().out.splitlines() if line.startswith("held-out"))
    assert float(printed["held-out loss after"]) < 0.8 * float(printed["held-out loss before"])
    assert (tmp_path / "adapter/adapter_config.json").is_file()
