"""`jax-moe serve` as a process."""

import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import jax
import numpy as np
import psutil
import pytest

import jax_moe
from jax_moe.frontend.worker import Worker
from jax_moe.server import process as front_ends
from tests.support.adapters import EVERYWHERE, write_adapter
from tests.support.checkpoints import greedy_of, ids_of, logits_of, tokens
from tests.support.processes import environment, noise
from tests.support.servers import Remote, eventually, front_end_of

VLLM = "--tensor_parallel_size 1 --data-parallel-size 2 --enable-expert-parallel --no-enable-prefix-caching"
GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True, "return_token_ids": True}
JSON = {"Content-Type": "application/json"}
SIZES = {"max_num_seqs": 1, "max_num_batched_tokens": 4, "block_size": 8, "max_model_len": 2048}


@contextmanager
def serving(folder, log, flags, **variables):
    flags = ["--port=0", *(f"--{name}={value}" for name, value in SIZES.items()), *flags]
    with log.open("w") as file:
        process = subprocess.Popen(
            [sys.executable, "-m", "jax_moe", "serve", folder, *flags], stderr=file, env=environment(**variables)
        )
    try:
        eventually(lambda: "Serving" in log.read_text() or process.poll() is not None, 300)
        assert process.poll() is None, log.read_text()
        yield process, Remote(re.search(r"(http://127\.0\.0\.1:\d+)/v1", log.read_text())[1])
    finally:
        process.kill()
        process.wait()


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def test_vllms_command_on_two_ranks_and_then_sigterm(narrow, narrow_model, tmp_path):
    prompts = [tokens(length, seed=length).tolist() for length in (3, 20, 11, 9)]
    seeded = {"seed": 5, "max_tokens": 9, "ignore_eos": True, "frequency_penalty": -1}
    cases = [seeded, seeded | {"top_k": 3}, seeded | {"top_p": 0.2}]
    llm = jax_moe.LLM(narrow_model, **SIZES)
    alone = [ids_of(llm.generate(prompts, jax_moe.SamplingParams(**case))) for case in cases]
    assert all(plain not in filtered for plain, *filtered in zip(*alone, strict=True))  # No rank can ignore a filter.

    with serving(narrow.mxfp4, tmp_path / "log", VLLM.split()) as (process, server), ThreadPoolExecutor() as pool:

        def complete(**body):
            return server.send(
                "/v1/completions", {"prompt": prompts, "ignore_eos": True, "return_token_ids": True} | body
            )[1]["choices"]

        assert [[each["token_ids"] for each in complete(**case)] for case in cases] == alone
        for prompt, choice in zip(prompts, complete(temperature=0, max_tokens=5, echo=True, logprobs=2), strict=True):
            ids = prompt + greedy_of(narrow.oracle, prompt, 5)
            want = jax.nn.log_softmax(logits_of(narrow.oracle, [ids])[0, :-1])[
                np.arange(len(ids) - 1), np.int32(ids[1:])
            ]
            np.testing.assert_allclose(choice["logprobs"]["token_logprobs"][1:], want, atol=1e-4)
        digits = complete(structured_outputs={"regex": "[0-9]{5}"}, ignore_eos=False)
        assert all(re.fullmatch("[0-9]{5}", choice["text"]) for choice in digits)
        eventually(lambda: server.metrics()["kv_cache_usage_perc"] == 0)
        metrics = server.metrics()
        assert min(metrics[f"rank_{name}_tokens_total:{rank}"] for name in ("step", "padding") for rank in "01") > 0

        others = psutil.Process(process.pid).children(recursive=True)
        long = pool.submit(complete, prompt=prompts[:2], max_tokens=300)
        eventually(lambda: server.metrics()["num_requests_running"] == 2)
        assert [server.metrics()[f"num_requests_running@{rank}"] for rank in "01"] == [1, 1]
        with server.half_sent("/v1/completions") as upload:
            process.send_signal(signal.SIGTERM)
            assert upload.readline().split()[1] == b"503"
        assert [len(each["token_ids"]) for each in long.result()] == [300, 300]
        assert process.wait(60) == 0, (tmp_path / "log").read_text()
        assert not any(map(is_alive, others))
    assert not noise((tmp_path / "log").read_text())


def test_adapters_on_two_ranks_and_then_a_rank_that_dies(narrow, tmp_path):
    prompt = tokens(11).tolist()
    all_but_experts = EVERYWHERE | {"target_parameters": ["router.weight"]}
    want = greedy_of(write_adapter(narrow.dense, tmp_path / "others", **all_but_experts), prompt, 8)
    write_adapter(narrow.dense, tmp_path / "experts")
    assert want != greedy_of(narrow.oracle, prompt, 8)

    flags = [*VLLM.split(), "--enable-lora"]
    with serving(narrow.mxfp4, tmp_path / "log", flags, VLLM_ALLOW_RUNTIME_LORA_UPDATING="True") as (process, server):

        def load(name):
            return server.send("/v1/load_lora_adapter", {"lora_name": name, "lora_path": f"{tmp_path}/{name}"}, **JSON)

        status, refusal = load("experts")
        assert status == 400 and "--expert-parallel-size" in refusal["error"]["message"]
        assert load("others")[0] == 200
        choices = server.send("/v1/completions", GREEDY | {"model": "others", "prompt": prompt, "n": 2})[1]["choices"]
        assert [choice["token_ids"] for choice in choices] == [want, want]
        assert [server.metrics()[f"generation_tokens_total@{rank}"] for rank in "01"] == [8, 8]

        assert server.send("/health")[0] == 200
        others = psutil.Process(process.pid).children(recursive=True)
        next(rank for rank in others if "--process-id=1" in rank.cmdline()).kill()
        assert process.wait(60) == 1
        with pytest.raises(OSError):
            server.send("/health")
        eventually(lambda: not any(map(is_alive, others)))
    assert "rank 1 died" in (tmp_path / "log").read_text()


def test_lora_modules_and_then_an_engine_that_is_killed(narrow, tmp_path):
    prompt = tokens(11).tolist()
    oracles = {str(narrow.mxfp4): narrow.oracle, "tuned": write_adapter(narrow.dense, tmp_path / "adapter")}
    want = {name: greedy_of(oracle, prompt, 8) for name, oracle in oracles.items()}
    assert want["tuned"] != want[str(narrow.mxfp4)]

    with serving(narrow.mxfp4, tmp_path / "log", ["--lora-modules", f"tuned={tmp_path}/adapter"]) as (process, server):
        for name, reply in want.items():
            _, response = server.send("/v1/completions", GREEDY | {"model": name, "prompt": prompt})
            assert response["choices"][0]["token_ids"] == reply
        assert server.send("/v1/unload_lora_adapter", {"lora_name": "tuned"}, **JSON)[0] == 404

        if sys.platform == "linux":
            assert not [
                each.path for each in front_end_of(process).memory_maps() if re.search("/(jaxlib|torch)/", each.path)
            ]
        others = psutil.Process(process.pid).children(recursive=True)
        with server.unread(
            "/v1/completions", GREEDY | {"prompt": prompt, "max_tokens": 2000, "stream": True}
        ) as stream:
            assert b"200" in stream.readline()
            process.kill()
            assert b"the engine of rank 0 has stopped" in stream.read()
        eventually(lambda: not any(map(is_alive, others)))
    assert "exits, since the engine of rank 0 has stopped" in (tmp_path / "log").read_text()


def test_a_front_end_that_is_killed_ends_the_engine(narrow_model):
    engine = jax_moe.LLM(narrow_model, **SIZES)._engine
    with (
        pytest.raises(ConnectionError, match="the front end was killed by SIGKILL"),
        front_ends.started(socket.create_server(("127.0.0.1", 0)), []) as front_end,
    ):
        front_end.process.kill()
        Worker(engine, front_end.link).run()


@pytest.mark.slow
def test_replicas_serve_an_adapter_on_the_experts_and_end_with_their_front_end(narrow, tmp_path):
    prompt = tokens(11).tolist()
    want = greedy_of(write_adapter(narrow.dense, tmp_path / "adapter"), prompt, 8)

    flags = ["-dp=2", "--expert-parallel-size=1", "--lora-modules", f"tuned={tmp_path}/adapter"]
    with serving(narrow.mxfp4, tmp_path / "log", flags) as (process, server):
        choices = server.send("/v1/completions", GREEDY | {"model": "tuned", "prompt": prompt, "n": 2})[1]["choices"]
        assert [choice["token_ids"] for choice in choices] == [want, want]
        assert [server.metrics()[f"generation_tokens_total@{rank}"] for rank in "01"] == [8, 8]

        others = psutil.Process(process.pid).children(recursive=True)
        front_end_of(process).kill()
        assert process.wait(60) == 1
        eventually(lambda: not any(map(is_alive, others)))
    assert "the front end has stopped" in (tmp_path / "log").read_text()


@pytest.mark.slow
def test_ctrl_c_lets_requests_run_and_a_second_ends_them(narrow, tmp_path):
    body = GREEDY | {"prompt": [1], "n": 50, "max_tokens": 2000, "stream": True}
    with (
        serving(narrow.mxfp4, tmp_path / "log", []) as (process, server),
        server.unread("/v1/completions", body) as stream,
    ):
        assert b"200" in stream.readline()
        others = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGINT)
        eventually(lambda: "Letting the running requests finish" in (tmp_path / "log").read_text())
        assert process.poll() is None

        process.send_signal(signal.SIGINT)
        assert process.wait(60) == -signal.SIGINT
        eventually(lambda: not any(map(is_alive, others)))
