"""Tinker's own SDK against the server. The oracle is `peft` on `transformers`, trained by PyTorch."""

import json
import pickle
import re
import shutil
import signal
import urllib.error
import urllib.request
from datetime import UTC, datetime, timedelta

import msgspec
import numpy as np
import peft
import pytest
import tinker
import torch
from safetensors.numpy import load_file
from tinker import AdamParams, ModelInput, SamplingParams

import jax_moe
from jax_moe.distributed import memory
from jax_moe.tinker import service as services
from jax_moe.tinker.checkpoints import Checkpoints
from jax_moe.tools.bench.engine.events import COMPILE_EVENT, counting_events
from tests.support.adapters import base_of
from tests.support.checkpoints import edit_json
from tests.support.processes import ROOT
from tests.support.servers import eventually
from tests.support.tinker_servers import KEY, NAME, Command, datum, logprobs_in, running

pytestmark = pytest.mark.usefixtures("few_shapes")
FIXTURES = ROOT / "tests/fixtures"
RANDOM = np.random.default_rng(0)
EXAMPLES = [RANDOM.integers(0, 250, length) for length in (40, 2, 23, 31)]
DATA = [datum(ids) for ids in EXAMPLES]
PROMPT = [11, 22, 33, 44, 55]
STEP = AdamParams(learning_rate=2e-3, eps=1e-4)
FAILED = tinker.RequestFailedError


@pytest.fixture(scope="module")
def packed(narrow):
    return jax_moe.load(narrow.mxfp4)


@pytest.fixture(scope="module")
def server(packed, tmp_path_factory):
    with running(packed, tmp_path_factory.mktemp("tinker")) as server:
        yield server


@pytest.fixture
def client(server):
    with server.client() as client:
        yield client


@pytest.fixture
def trainer(client):
    return new_trainer(client)


def new_trainer(client):
    return client.create_lora_training_client(NAME, rank=4, seed=1).result()


def train(trainer, steps=1):
    for _ in range(steps):
        trainer.forward_backward(DATA, "cross_entropy")
        trainer.optim_step(STEP).result()


def scores(trainer):
    return np.concatenate(logprobs_in(trainer.forward(DATA, "cross_entropy").result()))


def folder_of(server, saved):
    return server.service.checkpoints.find(saved.result().path).folder


def oracle_of(server, trainer, narrow, name="oracle"):
    folder = folder_of(server, trainer.save_weights_for_sampler(name))
    return peft.PeftModel.from_pretrained(base_of(narrow.dense), folder, is_trainable=True)


def all_logprobs(oracle, ids):
    return oracle(torch.tensor(np.array([ids]))).logits[0].log_softmax(-1)


def next_logprobs(oracle, ids):
    return all_logprobs(oracle, ids)[torch.arange(len(ids) - 1), torch.tensor(np.array(ids[1:]))]


def test_training_follows_pytorch(server, trainer, narrow):
    """Three steps of AdamW with clipping, each on gradients that add up over requests and rows."""
    oracle = oracle_of(server, trainer, narrow)
    trained = {name.replace(".default", ""): each for name, each in oracle.named_parameters() if each.requires_grad}
    optimizer = torch.optim.AdamW(trained.values(), lr=2e-3, betas=(0.8, 0.9), eps=1e-3, weight_decay=5.0)
    params = AdamParams(learning_rate=2e-3, beta1=0.8, beta2=0.9, eps=1e-3, weight_decay=5.0, grad_clip_norm=20)

    for _ in range(3):
        first, second = (trainer.forward_backward(data, "cross_entropy") for data in (DATA, DATA * 6))
        step = trainer.optim_step(params)

        want = [next_logprobs(oracle, ids) for ids in EXAMPLES]
        loss = -torch.cat(want).sum()
        (7 * loss).backward()
        norm = torch.nn.utils.clip_grad_norm_(trained.values(), 20)
        optimizer.step()
        optimizer.zero_grad()

        for got, expected in zip(logprobs_in(second.result()), want * 6, strict=True):
            np.testing.assert_allclose(got, expected.detach(), atol=2e-3)
        assert first.result().metrics["loss:sum"] == pytest.approx(loss.item(), rel=1e-4)
        assert step.result().metrics["grad_norm"] == pytest.approx(norm.item(), rel=1e-3)
        assert norm > 20

    stored = load_file(folder_of(server, trainer.save_weights_for_sampler("end")) / "adapter_model.safetensors")
    assert set(stored) == set(trained)
    assert all(any(part in name for name in stored) for part in ("q_proj", "experts", "lm_head"))
    for name, values in stored.items():
        np.testing.assert_allclose(values, trained[name].detach(), atol=2e-5, err_msg=name)


def test_only_the_first_step_compiles(trainer):
    train(trainer)
    with counting_events() as events:
        train(trainer, steps=2)
    assert not events[COMPILE_EVENT]


def test_a_custom_loss_over_several_targets(server, trainer, narrow):
    """The SDK sends a matrix that is mostly zeros as a sparse one."""
    oracle = oracle_of(server, trainer, narrow)
    ids = EXAMPLES[0]
    targets = torch.zeros(len(ids) - 1, 3, dtype=torch.long)
    targets[-4:] = torch.tensor(RANDOM.integers(1, 250, (4, 3)))
    data = [datum(ids, target_tokens=targets, weights=torch.zeros(targets.shape)), DATA[2]]
    assert data[0].loss_fn_inputs["target_tokens"].sparse_col_indices

    def loss(data, logprobs):
        assert [each.shape for each in logprobs] == [targets.shape, (len(EXAMPLES[2]) - 1,)]
        return (logprobs[0][-4:] ** 2).sum() + logprobs[1].sum(), {}

    trainer.forward_backward_custom(data, loss).result()
    loss(data, [all_logprobs(oracle, ids)[:-1].gather(1, targets), next_logprobs(oracle, EXAMPLES[2])])[0].backward()
    want = torch.nn.utils.get_total_norm([each.grad for each in oracle.parameters() if each.requires_grad])
    assert trainer.optim_step(STEP).result().metrics["grad_norm"] == pytest.approx(want.item(), rel=1e-3)


def test_a_bad_request_leaves_the_gradients(client, trainer):
    ids = EXAMPLES[0]
    ones = np.ones(len(ids) - 1, np.float32)
    image = ModelInput(chunks=[tinker.types.ImageChunk(data=b"x", format="png", expected_tokens=1)])
    trainer.forward_backward(DATA, "cross_entropy")

    for bad, message in [
        (datum(np.array([5, 261, 7])), "datum 1500: model_input has the id 261"),
        (datum(np.array([5, 6, -1])), "target_tokens has the id -1"),
        (datum(ids, weights=ones[1:]), r"weights has the shape \(38,\), but model_input has 39"),
        (datum(ids, weights=ones * np.nan), "weights has values that are not finite"),
        (datum(ids, weights=ones, target_tokens=ones), "target_tokens must be integers"),
        (datum(ids, advantages=ones), "takes the loss_fn_inputs"),
        (datum(np.array([5])), "must have from 1 to"),
        (tinker.Datum(image, DATA[1].loss_fn_inputs), "no images"),
    ]:
        with pytest.raises(FAILED, match=message):  # By default, the SDK would send the first 1024 apart.
            trainer.forward_backward([DATA[1]] * 1500 + [bad], "cross_entropy").result()
    with pytest.raises(FAILED, match="were not kept"):
        trainer.forward_backward([datum(ids, weights=ones * 3e38)], "cross_entropy").result()
    with pytest.raises(FAILED, match=r"no public definition.*importance_sampling"):
        trainer.forward_backward(DATA, "stable_reinforce").result()
    with pytest.raises(FAILED, match="beta2 must be"):
        trainer.optim_step(AdamParams(beta2=1)).result()
    trainer.optim_step(STEP)
    assert trainer.optim_step(STEP).result().metrics == {"skipped_without_gradients": 1}

    undisturbed = new_trainer(client)
    train(undisturbed)
    np.testing.assert_array_equal(scores(trainer), scores(undisturbed))


def test_each_sampling_client_keeps_its_weights(server, client, trainer, narrow):
    samplers = [client.create_sampling_client(base_model=NAME).result()]
    oracles = [narrow.oracle]
    for name in "ab":
        train(trainer, 2)
        samplers.append(trainer.save_weights_and_get_sampling_client().result())
        oracles.append(oracle_of(server, trainer, narrow, name))
    path = trainer.save_weights_for_sampler("named").result().path
    samplers += [client.create_sampling_client(path).result(), pickle.loads(pickle.dumps(samplers[1]))]
    oracles += [oracles[2], oracles[1]]
    train(trainer)

    params = SamplingParams(max_tokens=6, stop=[])
    futures = [each.sample(ModelInput.from_ints(PROMPT), 3, params, include_prompt_logprobs=True) for each in samplers]
    for future, oracle in zip(futures, oracles, strict=True):
        response = future.result()
        assert len({tuple(each.tokens) for each in response.sequences}) == 3
        for sequence in response.sequences:
            assert (len(sequence.tokens), sequence.stop_reason, response.prompt_logprobs[0]) == (6, "length", None)
            want = next_logprobs(oracle, PROMPT + sequence.tokens).detach()
            np.testing.assert_allclose(response.prompt_logprobs[1:] + sequence.logprobs, want, atol=1e-3)
    assert len({round(future.result().prompt_logprobs[-1], 2) for future in futures}) == 3
    samplers[-1].holder.close()  # The copy has a heartbeat of its own.


def test_a_sampling_client_is_described(server, client):
    sampler_id = client.create_sampling_client(base_model=NAME).result()._sampling_session_id
    described = server.rest().get_sampler(sampler_id).result()
    assert (described.sampler_id, described.base_model, described.model_path) == (sampler_id, NAME, None)


def test_inflight_clients_follow_the_run_and_old_weights_leave_the_memory(server, client, trainer, monkeypatch):
    def score(sampler):
        return sampler.compute_logprobs(ModelInput.from_ints(PROMPT)).result()[1:]

    named = client.create_sampling_client(trainer.save_weights_for_sampler("first").result().path).result()
    unnamed = trainer.save_weights_and_get_sampling_client().result()
    inflight = trainer.save_weights_and_get_sampling_client(kind="inflight").result()
    before = score(unnamed)

    monkeypatch.setattr(server.service.recent_weights, "most_bytes", 1)
    train(trainer)
    newest = trainer.save_weights_and_get_sampling_client(kind="inflight").result()
    assert score(inflight) == score(newest) != pytest.approx(before, abs=1e-2)
    assert score(named) == pytest.approx(before, abs=1e-5)
    with pytest.raises(FAILED, match="save them with save_weights_for_sampler"):
        score(unnamed)


def test_the_options_of_sampling(client, trainer, narrow):
    sampler = client.create_sampling_client(base_model=NAME).result()

    def sample(options=None, prompt=PROMPT, **params):
        params = SamplingParams(**{"max_tokens": 8, "seed": 3} | params)
        return sampler.sample(ModelInput.from_ints(prompt), 1, params, **options or {}).result()

    options = {"include_prompt_logprobs": True, "topk_prompt_logprobs": 3, "prompt_logprobs_last_n": 2}
    response = sample(options | {"topk_sample_logprobs": 2}, temperature=0.5)
    (sequence,) = response.sequences
    want = all_logprobs(narrow.oracle, PROMPT + sequence.tokens).detach()
    assert response.prompt_logprobs[:3] == response.topk_prompt_logprobs[:3] == [None] * 3
    top = want[3].topk(3)
    np.testing.assert_allclose(response.topk_prompt_logprobs[4], np.stack([top.indices, top.values], 1), atol=1e-4)

    drawn_from = (want[4:-1] / 0.5).log_softmax(-1)
    np.testing.assert_allclose(sequence.logprobs, drawn_from[range(8), sequence.tokens], atol=1e-4)
    assert [[token for token, _ in each] for each in sequence.topk_logprobs] == drawn_from.topk(2).indices.tolist()

    tokens = sample().sequences[0].tokens
    decode = jax_moe.load(narrow.mxfp4).tokenizer.decode
    at = next(at for at in range(1, 8) if decode([tokens[at]], False).isascii() and tokens[at] not in tokens[:at])
    for stop in ([tokens[at]], decode([tokens[at]], False)):
        (stopped,) = sample(stop=stop).sequences
        assert (stopped.tokens, stopped.stop_reason, len(stopped.logprobs)) == (tokens[: at + 1], "stop", at + 1)

    for arguments, message in [
        ({"prompt": [5] * 200}, "200 tokens"),
        ({"prompt": [999]}, "999"),
        ({"temperature": -1}, "temperature"),
        ({"options": {"topk_prompt_logprobs": 21}}, "topk_prompt_logprobs must be"),
        ({"options": {"prompt_alt_tokens_k": 1}}, "prompt_alt_tokens_k is not supported"),
    ]:
        with pytest.raises(FAILED, match=message):
            sample(**arguments)


def test_a_run_resumes_after_a_restart(packed, tmp_path):
    with running(packed, tmp_path) as server, server.client() as client:
        trainer = client.create_lora_training_client(NAME, rank=4, user_metadata={"renderer_name": "mine"}).result()
        trainer.save_state("step")
        train(trainer, 2)
        with pytest.raises(FAILED, match="exists already"):
            trainer.save_state("step").result()
        path = trainer.save_state("step", overwrite=True).result().path
        saved = scores(trainer)
        train(trainer)
        want = scores(trainer)

    (leftover := tmp_path / "20270101-000000-weights-0123abcd.partial-0123abcd").mkdir()
    with running(packed, tmp_path) as server, server.client() as client:
        assert not leftover.exists()
        assert len(list(tmp_path.glob("*-weights-*"))) == 2
        assert server.rest().get_training_run_by_tinker_path(path).result().user_metadata == {"renderer_name": "mine"}
        assert server.rest().get_weights_info_by_tinker_path(path).result().lora_rank == 4

        resumed = client.create_training_client_from_state_with_optimizer(path).result()
        fresh = client.create_training_client_from_state(path).result()
        np.testing.assert_array_equal(scores(fresh), saved)
        train(resumed)
        train(fresh)
        np.testing.assert_array_equal(scores(resumed), want)
        assert np.abs(scores(fresh) - want).max() > 1e-2

        autosaved = client.create_training_client_from_state(path.replace("/step", "/jax-moe-autosave")).result()
        np.testing.assert_array_equal(scores(autosaved), want)
        with pytest.raises(OSError, match="another server is using"):
            Checkpoints(tmp_path)


def test_a_state_of_version_1_resumes_only_on_its_base(packed, tmp_path):
    """The values are those of the server that wrote it."""
    want = json.loads((FIXTURES / "tinker-version-1.json").read_text())
    folder = shutil.copytree(FIXTURES / "tinker-version-1", tmp_path / "checkpoints")
    data = [datum(np.array(want["ids"]))]

    with running(jax_moe.load(FIXTURES / "version-1"), folder) as server, server.client() as client:
        trainer = client.create_training_client_from_state_with_optimizer(want["path"]).result()
        for logprobs in want["logprobs"]:
            output = trainer.forward_backward(data, "cross_entropy")
            trainer.optim_step(STEP)
            np.testing.assert_allclose(logprobs_in(output.result())[0], logprobs, atol=5e-4)

    with running(packed, folder) as server, server.client() as client, pytest.raises(FAILED, match="other weights"):
        client.create_training_client_from_state(want["path"]).result()

    edit_json(next(folder.glob("*/tinker.json")), version=2)
    with pytest.raises(ValueError, match="version 2 is newer than this release reads"):
        Checkpoints(folder)


def test_names_listing_deleting_and_expiry(server, client, trainer):
    for name in ("../up", "a/b", "", ".", "a?b", "x" * 201):
        with pytest.raises(FAILED, match="a name has up to 200"):
            trainer.save_state(name).result()
    earlier = folder_of(server, new_trainer(client).save_weights_for_sampler("earlier"))
    state = trainer.save_state("distinctive", ttl_seconds=3600).result().path
    weights = trainer.save_weights_for_sampler("distinctive", user_metadata={"a": "b"}).result().path
    store = server.service.checkpoints
    assert not list(store.folder.rglob("*distinctive*"))
    assert (store.folder / "latest").resolve() == store.find(weights).folder

    with pytest.raises(tinker.BadRequestError, match="this needs save_weights_for_sampler"):
        client.create_sampling_client(state).result()
    with pytest.raises(FAILED, match="no checkpoint 'tinker://x/weights/y'"):
        client.create_training_client_from_state("tinker://x/weights/y").result()

    def listed():
        return {
            each.tinker_path: each for each in server.rest().list_checkpoints(trainer.model_id).result().checkpoints
        }

    assert listed()[weights].user_metadata == {"a": "b"}
    assert listed()[state].expires_at - datetime.now(UTC) > timedelta(minutes=50)
    folders = [store.find(path).folder for path in (state, weights)]
    server.rest().delete_checkpoint_from_tinker_path(weights).result()
    msgspec.structs.force_setattr(store.find(state).record, "expires_at", datetime.now(UTC))
    later = trainer.save_state("later").result().path
    assert list(listed()) == [later]
    assert not any(folder.exists() for folder in folders)
    assert (store.folder / "latest").resolve() == earlier

    shutil.rmtree(store.find(later).folder)
    assert not listed()
    assert trainer.save_state("later").result().path == later


def test_a_silent_client_makes_room_and_loses_nothing(server, client, trainer, monkeypatch):
    train(trainer)
    want = scores(trainer)
    with monkeypatch.context() as patch, server.client() as other:
        patch.setattr(services, "SILENT_SECONDS_IF_FULL", -1)
        new_trainer(other)
        np.testing.assert_array_equal(scores(trainer), want)

        patch.setattr(
            memory, "free_bytes", lambda: 0 if server.service.clients.run(trainer.model_id).is_open else 1 << 30
        )
        new_trainer(other)

    with pytest.raises(FAILED, match="was silent") as failure:
        scores(trainer)
    path = failure.value.message.partition("its state is in ")[2].split()[0]
    np.testing.assert_array_equal(scores(client.create_training_client_from_state(path).result()), want)


def test_a_client_that_cannot_be_served_is_refused(client, monkeypatch):
    for arguments, message in [
        ({"base_model": "other"}, "has the model 'tiny', not 'other'"),
        ({"base_model": NAME, "rank": 257}, "rank must be an integer from 1 to 256"),
        ({"base_model": NAME, "optimizer": tinker.types.DimuonOptimizerConfig()}, "only optimizer is adamw"),
    ]:
        with pytest.raises(FAILED, match=message):
            client.create_lora_training_client(**arguments).result()

    # For each unit of rank, attention has 2,560 parameters, the experts 7,168 and the head 389. Each takes 44 bytes.
    for_a_row = 512 * 4 * (2 * 128 + 8 * 4 * (128 + 64)) + 3 * 512 * 261 * 4
    monkeypatch.setattr(memory, "free_bytes", lambda: for_a_row + 44 * 10_117 * 5)
    with pytest.raises(FAILED, match=r"60,702 parameters.*rank 5 would fit; with train_mlp=False, rank 6 would fit"):
        client.create_lora_training_client(NAME, rank=6).result()
    assert client.create_lora_training_client(NAME, rank=5).result().get_info().lora_rank == 5


def test_a_cancelled_request_stops_sampling(server, client):
    sampler = client.create_sampling_client(base_model=NAME).result()
    future = sampler.sample(ModelInput.from_ints(PROMPT), 1024, SamplingParams(stop=[]))  # Minutes of work.
    eventually(lambda: server.service.sampler.is_busy, 60)
    eventually(lambda: len(server.service.sampler._jobs) in range(1000, 1024), 60)  # By now the SDK has the id.
    future.future().cancel()
    eventually(lambda: not server.service.sampler.is_busy, 20)
    assert sampler.sample(ModelInput.from_ints(PROMPT), 1, SamplingParams(max_tokens=2)).result().sequences[0].tokens


def test_the_command_makes_a_key_and_saves_when_its_terminal_closes(narrow, tmp_path, monkeypatch):
    monkeypatch.delenv("TINKER_API_KEY", raising=False)
    with Command(narrow.mxfp4, tmp_path, f"--served-model-name={NAME}") as command:
        url, key = re.search(r"export TINKER_BASE_URL=(\S+) TINKER_API_KEY=(\S+)", command.log.read_text()).groups()
        assert (url, post(command, "client/config", {}, key="")[0]) == (command.url, 401)
        client = tinker.ServiceClient(base_url=url, api_key=key)
        train(new_trainer(client))
        command.process.send_signal(signal.SIGHUP)
        assert command.process.wait(60) == 0
        client.holder.close()  # `client.close` would try for minutes to tell the server.

    (record,) = command.checkpoints.glob("*/tinker.json")
    assert json.loads(record.read_text())["steps"] == 1


def test_the_manuals_python_runs(server, monkeypatch):
    monkeypatch.setenv("TINKER_BASE_URL", server.url)
    monkeypatch.setenv("TINKER_API_KEY", KEY)
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/tinker.md").read_text(), re.S)
    names = {}
    exec(code.replace("openai/gpt-oss-20b", NAME).replace("rank=8", "rank=4"), names)
    assert names["output"].result().metrics["loss:sum"] > 0 and len(names["response"].sequences) == 4


def post(server, route, body, key=KEY):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    try:
        response = urllib.request.urlopen(
            urllib.request.Request(f"{server.url}/api/v1/{route}", data, {"X-API-Key": key})
        )
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, json.load(response)


def test_a_retried_request_is_applied_once_and_in_order(server, trainer):
    trainer.forward_backward(DATA, "cross_entropy").result()
    step = {"model_id": trainer.model_id, "seq_id": 5, "adam_params": {}}
    first, again = post(server, "optim_step", step), post(server, "optim_step", step)
    assert first == again
    request = {"request_id": first[1]["request_id"]}
    assert post(server, "retrieve_future", request)[1]["metrics"]["grad_norm"] > 0
    assert post(server, "optim_step", step) == first
    assert post(server, "retrieve_future", request)[1]["metrics"]["grad_norm"] > 0

    status, body = post(server, "optim_step", step | {"seq_id": 4})
    assert (status, "after a later one" in body["detail"]) == (400, True)
    assert server.service.clients.run(trainer.model_id).trainer.steps == 1


@pytest.mark.parametrize(
    ("route", "body", "key", "status", "message"),
    [
        ("create_session", {}, "tml-wrong", 401, "API key"),
        ("create_session", b"{", KEY, 400, "JSON"),
        ("forward_backward", b"\xff\xff", KEY, 400, "protobuf"),
        ("optim_step", {"model_id": "x", "seq_id": 1, "adam_params": {}}, KEY, 404, "no training client"),
        ("session_heartbeat", {"session_id": "x"}, KEY, 404, "restarted"),
        ("retrieve_future", {"request_id": "x"}, KEY, 410, "expired"),
        ("copy_weights", {}, KEY, 404, "does not have POST /api/v1/copy_weights"),
    ],
)
def test_a_bad_request_is_told_why(server, route, body, key, status, message):
    got, answer = post(server, route, body, key)
    assert (got, message in answer["detail"]) == (status, True)


def test_with_fp8_activations_adapters_leave_the_experts_alone_and_train_exactly(packed, client, tmp_path):
    def without_experts(client):
        return client.create_lora_training_client(NAME, rank=4, seed=1, train_mlp=False).result()

    with running(packed, tmp_path, moe_activation_dtype="fp8") as lossy, lossy.client() as lossy_client:
        with pytest.raises(FAILED, match="cannot go with adapters on the experts: train with train_mlp=False"):
            new_trainer(lossy_client)
        assert np.array_equal(scores(without_experts(lossy_client)), scores(without_experts(client)))
