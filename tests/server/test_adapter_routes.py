"""Loading and unloading adapters while the server runs, with `peft` as the oracle."""

import shutil
import threading

import pytest

from jax_moe import LLM
from tests.support.adapters import write_adapter
from tests.support.checkpoints import SMALL, greedy_of, tokens
from tests.support.requests import IDS, TEXT
from tests.support.servers import running

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
JSON = {"Content-Type": "application/json"}
PROMPT = tokens(27).tolist()  # Three pages, which the prefix cache could share.


@pytest.fixture(scope="module")
def adapters(narrow, tmp_path_factory):
    """Two folders, each with its reply."""
    folders = [tmp_path_factory.mktemp("adapter") for _ in range(2)]
    replies = [greedy_of(write_adapter(narrow.dense, folder, seed), PROMPT, 8) for seed, folder in enumerate(folders)]
    assert replies[0] != replies[1]
    return dict(zip(map(str, folders), replies, strict=True))


@pytest.fixture(scope="module")
def engine(narrow_model):
    return LLM(narrow_model, **SMALL | {"max_num_seqs": 1}, enable_lora=True, max_loras=1, max_lora_rank=4)._engine


@pytest.fixture
def server(engine):
    with running(engine, updates_adapters=True, api_keys=["key"]) as remote:
        yield remote


def send(server, path, body):
    return server.send(path, body, Authorization="Bearer key", **JSON)


def reply_of(server):
    status, answer = send(server, TEXT, {"model": "a", "prompt": PROMPT, "temperature": 0, "max_tokens": 8} | IDS)
    return answer["choices"][0]["token_ids"] if status == 200 else status


def test_requests_finish_on_the_adapter_that_they_began_with(server, engine, adapters, monkeypatch, tmp_path):
    go, step = threading.Event(), engine.step
    monkeypatch.setattr(engine, "step", lambda: go.wait(60) and step())

    replies = []
    for folder in adapters:  # One name and one path, whose files are written again.
        shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
        answer = send(server, LOAD, {"lora_name": "a", "lora_path": str(tmp_path), "load_inplace": True})
        assert answer == (200, "Success: LoRA adapter 'a' added successfully.")
        replies.append(
            server.client.completions.create(
                model="a", prompt=PROMPT, temperature=0, max_tokens=8, stream=True, extra_body=IDS
            )
        )
    assert [(model.id, model.parent) for model in server.client.models.list()] == [("m", None), ("a", "m")]
    assert "lora_requests_info:1::a" in server.metrics()

    assert send(server, UNLOAD, {"lora_name": "a"}) == (200, "Success: LoRA adapter 'a' removed successfully.")
    assert reply_of(server) == 404
    go.set()
    got = [[token for chunk in reply for token in chunk.choices[0].token_ids] for reply in replies]
    assert got == list(adapters.values())
    assert [model.id for model in server.client.models.list()] == ["m"]
    assert "lora_requests_info:1::" in server.metrics()


def test_a_load_that_is_refused_leaves_the_adapter_as_it_was(server, adapters, tmp_path):
    first, second = adapters
    assert send(server, LOAD, {"lora_name": "a", "lora_path": first})[0] == 200
    shutil.copytree(second, tmp_path, dirs_exist_ok=True)
    (tmp_path / "adapter_model.safetensors").write_bytes(b"cut off")

    good = {"lora_name": "a", "lora_path": second, "load_inplace": True}
    for path, body, status, message in [
        (LOAD, good | {"load_inplace": False}, 400, "already been loaded"),
        (LOAD, good | {"lora_name": "m"}, 400, "the base model's name"),
        (LOAD, good | {"lora_name": "a,b"}, 400, "lora_name"),
        (LOAD, good | {"lora_path": f"{tmp_path}/none"}, 404, "no such folder"),
        (LOAD, good | {"lora_path": str(tmp_path)}, 400, "adapter_model.safetensors"),
        (LOAD, good | {"rank": 4}, 400, "unknown field `rank`"),
        (LOAD, {"lora_name": "a"}, 400, "lora_path"),
        (UNLOAD, {"lora_name": "m"}, 404, "cannot be found"),
    ]:
        got, refusal = send(server, path, body)
        assert got == status and message in refusal["error"]["message"], refusal

    assert server.send(LOAD, good, **JSON)[0] == 401
    assert server.send(LOAD, good, Authorization="Bearer key")[0] == 415
    assert reply_of(server) == adapters[first]


def test_the_routes_are_off_by_default(engine, adapters):
    with running(engine) as server:
        status, refusal = send(server, LOAD, {"lora_name": "a", "lora_path": min(adapters)})
        assert status == 404 and "VLLM_ALLOW_RUNTIME_LORA_UPDATING" in refusal["error"]["message"]
        assert reply_of(server) == 404
