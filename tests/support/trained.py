"""The small trained GPT-OSS of `bench checkpoint`, its held-out text, and `transformers` as its oracle."""

import fcntl
import hashlib
import shutil
from pathlib import Path

import numpy as np
import torch
import transformers

from jax_moe.tools.weights import trained
from tests.support.checkpoints import logits_of
from tests.support.processes import python
from tests.support.reference import DEVICE


def train_once(cache):
    """Returns the checkpoint's folder, which every process and later run shares until the trainer changes."""
    version = hashlib.sha256(Path(trained.__file__).read_bytes() + repr(trained.SCHEDULE).encode()).hexdigest()
    folder = cache.mkdir("trained") / version[:12]
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "config.json").exists():  # It is written last.
            shutil.rmtree(folder, ignore_errors=True)
            result = python("-m", "jax_moe", "bench", "checkpoint", folder, "--shape=trained", "--traceback")
            assert result.returncode == 0, result.stderr[-3000:]
            print(result.stderr)
    return folder


def held_out(folder, count, length):
    """Evenly spaced excerpts, as tokens [count, length]."""
    text = np.frombuffer((folder / trained.HELD_OUT).read_bytes(), np.uint8)
    starts = np.linspace(0, len(text) - length, count, dtype=int)
    return text[starts[:, None] + np.arange(length)].astype(np.int32)


def oracle_of(folder, dtype):
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "device_map": DEVICE}
    unpack = transformers.Mxfp4Config(dequantize=True)
    oracle = transformers.GptOssForCausalLM.from_pretrained(folder, dtype=dtype, quantization_config=unpack, **options)
    return torch.nn.Module.float(oracle) if dtype == torch.float32 else oracle  # It unpacks MXFP4 to bfloat16.


def distributions_of(oracle, ids):
    """The logprobs [batch, time - 1, vocab] of what follows each token but the last."""
    return torch.tensor(logits_of(oracle, ids))[:, :-1].log_softmax(-1).numpy()


def logprobs_of(oracle, ids):
    """The logprobs [batch, time - 1] of each token but the first."""
    return np.take_along_axis(distributions_of(oracle, ids), ids[:, 1:, None], axis=2)[..., 0]
