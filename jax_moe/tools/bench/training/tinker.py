"""Times training and rollouts through Tinker's SDK, against a server in this process."""

import asyncio
import secrets
import socket
import statistics
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tinker

from jax_moe.engine.options import EngineOptions
from jax_moe.model import Model
from jax_moe.server.app import url_of
from jax_moe.tinker.checkpoints import Checkpoints
from jax_moe.tinker.http.app import serving
from jax_moe.tinker.service import Service
from jax_moe.tools.bench.rows import Row, TinkerLoopRow, TinkerStepRow
from jax_moe.tools.bench.training.cases import RANK, TrainingCase, time_steps

_NAME = "bench"
_GROUP = 8  # Rollouts of one prompt.
_TIMED_LOOPS = 2


class Settings(NamedTuple):
    case: TrainingCase
    direct_ms: float | None  # Of that case's step, without the server.
    rollouts: int
    prompt_tokens: int
    new_tokens: int
    train_mlp: bool


def rows(model: Model, settings: Settings) -> list[Row]:
    async def serve(service: Service, listener: socket.socket) -> list[Row]:
        key = f"tml-{secrets.token_hex()}"
        async with serving(service, listener, key):
            return await asyncio.to_thread(measure, url_of(listener), key)

    def measure(url: str, key: str) -> list[Row]:
        measured = []
        for row in (_step_row, _loop_row):
            with tinker.ServiceClient(base_url=url, api_key=key) as client:
                measured.append(row(client, settings, model.config.vocab_size))
        return measured

    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Checkpoints(Path(folder))) as checkpoints,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        return asyncio.run(
            serve(Service(model, _NAME, EngineOptions(logprobs_mode="processed_logprobs"), checkpoints), listener)
        )


def _datum(ids: Sequence[int], **inputs: np.ndarray) -> tinker.Datum:
    tensors = {"target_tokens": np.array(ids[1:]), **inputs}
    return tinker.Datum(
        tinker.ModelInput.from_ints(list(ids[:-1])),
        {name: tinker.TensorData.from_numpy(values) for name, values in tensors.items()},
    )


def _step_row(client: tinker.ServiceClient, settings: Settings, vocab_size: int) -> Row:
    case = settings.case
    trainer = client.create_lora_training_client(
        _NAME, RANK, train_mlp=settings.train_mlp, train_unembed=False
    ).result()
    examples = np.split(case.token_ids(vocab_size)[0], np.cumsum(case.lengths)[:-1])
    weight = 1 / (case.tokens - len(examples))
    data = [_datum(ids.tolist(), weights=np.full(len(ids) - 1, weight, np.float32)) for ids in examples]

    def step() -> float:
        output = trainer.forward_backward(data, "cross_entropy")
        trainer.optim_step(tinker.AdamParams()).result()
        return output.result().metrics["loss:sum"]

    timed = time_steps(step)
    return TinkerStepRow(
        case=case.name,
        tinker_ms=timed.milliseconds,
        direct_ms=settings.direct_ms,
        ratio=round(settings.direct_ms / timed.milliseconds, 2) if settings.direct_ms else None,
        loss=timed.first_loss,
    )


def _loop_row(client: tinker.ServiceClient, settings: Settings, vocab_size: int) -> Row:
    """Time a loop of rollouts and updates, with the SDK's default adapter. The first round only compiles."""
    trainer = client.create_lora_training_client(_NAME, train_mlp=settings.train_mlp).result()
    sampler = trainer.save_weights_and_get_sampling_client().result()
    random = np.random.default_rng(0)
    params = tinker.SamplingParams(max_tokens=settings.new_tokens, stop=[])
    sizes = [min(_GROUP, settings.rollouts - start) for start in range(0, settings.rollouts, _GROUP)]

    marks = []
    for _ in range(1 + _TIMED_LOOPS):
        prompts = random.integers(0, vocab_size, (len(sizes), settings.prompt_tokens)).tolist()
        started = time.perf_counter()
        futures = [
            sampler.sample(tinker.ModelInput.from_ints(ids), n, params) for ids, n in zip(prompts, sizes, strict=True)
        ]
        rollouts = [
            (ids, each) for ids, group in zip(prompts, futures, strict=True) for each in group.result().sequences
        ]
        sampled = time.perf_counter()

        before = (settings.prompt_tokens - 1, 0)
        logprobs = np.pad(np.array([each.logprobs for _, each in rollouts], np.float32), ((0, 0), before))
        advantages = np.pad(np.ones(settings.new_tokens, np.float32), before)
        data = [
            _datum(ids + each.tokens, logprobs=own, advantages=advantages * (-1) ** index)
            for index, ((ids, each), own) in enumerate(zip(rollouts, logprobs, strict=True))
        ]
        output = trainer.forward_backward(data, "importance_sampling").result()
        trainer.optim_step(tinker.AdamParams(learning_rate=1e-5)).result()
        trained = time.perf_counter()

        sampler = trainer.save_weights_and_get_sampling_client().result()
        sampler.sample(tinker.ModelInput.from_ints(prompts[0]), 1, tinker.SamplingParams(max_tokens=1)).result()
        marks.append([started, sampled, trained, time.perf_counter()])

    sample_s, train_s, switch_s = (round(statistics.median(part), 3) for part in np.diff(marks[1:]).T.tolist())
    scored = np.stack([each["logprobs"].to_numpy() for each in output.loss_fn_outputs])
    return TinkerLoopRow(
        case="rollouts",
        rollouts=settings.rollouts,
        sample_s=sample_s,
        train_s=train_s,
        update_to_token_s=switch_s,
        logprob_gap=float(f"{np.abs(scored - logprobs)[:, -settings.new_tokens :].mean():.2g}"),
    )
