import gc
import inspect
import itertools
import os
import random
import signal
import sys
import sysconfig
import traceback

import jax
import numpy as np
import pytest

import jax_moe
from bridge.kernels.select import reference
from jax_moe import LLM
from jax_moe.engine.workload import Workload
from jax_moe.sampling_params import SamplerVariant
from tests.support.checkpoints import (
    CALL,
    END,
    RETURN,
    SMALL,
    copy,
    edit_json,
    greedy_of,
    ids_of,
    logits_of,
    tokens,
    write_gpt_oss,
)
from tests.support.engines import GREEDY, PAGE_BYTES, PROMPTS, WINDOW_BYTES, engine_of, like, run
from tests.support.processes import ROOT

OUR_SOURCE = (str(ROOT / "jax_moe"), str(ROOT / "bridge"))


@pytest.fixture(scope="module")
def llm(narrow_model):
    return LLM(narrow_model, **SMALL)


@pytest.fixture(scope="module")
def cramped(narrow_model):
    return LLM(narrow_model, **SMALL, kv_cache_bytes=WINDOW_BYTES + 8 * PAGE_BYTES)


def test_greedy_tokens_equal_transformers(llm, want):
    results = llm.generate(PROMPTS, GREEDY)
    assert ids_of(results) == want
    assert [result.prompt_token_ids for result in results] == PROMPTS
    assert {result.outputs[0].finish_reason for result in results} == {"length"}


def test_the_published_window_with_default_settings(tiny, model):
    prompts = [tokens(length, seed=length).tolist() for length in (126, 128, 129, 700)]
    results = LLM(model, max_model_len=1024).generate(prompts, like(GREEDY, max_tokens=4))
    assert ids_of(results) == [greedy_of(tiny.oracle, prompt, 4) for prompt in prompts]


def test_the_same_alone_in_a_crowd_and_after_preemption(llm, cramped):
    kinds = [{"temperature": 0}, {"temperature": 1}, {"temperature": 0.7, "top_k": 9}, {"temperature": 2, "top_p": 0.8}]
    params = [like(GREEDY, seed=seed, **kinds[seed % 4]) for seed in range(len(PROMPTS))]
    alone = [ids_of(llm.generate(*pair))[0] for pair in zip(PROMPTS, params, strict=True)]
    assert ids_of(llm.generate(PROMPTS, params)) == alone

    before = cramped._engine.status.preemptions
    assert ids_of(cramped.generate(PROMPTS, params)) == alone
    assert cramped._engine.status.preemptions > before
    assert cramped._engine.status.used_pages == 0


def test_new_weights_clear_the_prefix_cache(narrow):
    model = jax_moe.load(narrow.dense)
    llm = LLM(model, **SMALL)
    llm.generate(PROMPTS[5], GREEDY)
    model.embedding[...] = model.embedding[...][::-1]
    llm.update_weights(model)
    (result,) = run(llm._engine, PROMPTS[5:6], like(GREEDY, max_tokens=1))
    assert result.cached_tokens == 0
    assert result.token_ids == greedy_of(narrow.oracle, [260 - token for token in PROMPTS[5]], 1)


def test_penalties_count_only_new_tokens_even_after_preemption(narrow, llm, cramped, want):
    def penalised(prompt):
        new = []
        for _ in range(20):
            logits = logits_of(narrow.oracle, [prompt + new])[0, -1]
            counts = np.bincount(np.int32(new), minlength=261)
            new.append(int((logits + 1.5 * (counts > 0) - 0.7 * counts).argmax()))
        return new

    params = like(GREEDY, presence_penalty=-1.5, frequency_penalty=0.7)
    expected = list(map(penalised, PROMPTS[2:7]))
    assert expected != want[2:7]
    for each in (llm, llm, cramped):
        assert ids_of(each.generate(PROMPTS[2:7], params)) == expected


def test_seeds(llm):
    sampled = like(GREEDY, temperature=1)
    choices = [choice.token_ids for choice in llm.generate(PROMPTS[1], like(sampled, n=3, seed=7))[0].outputs]
    assert choices == ids_of(llm.generate([PROMPTS[1]] * 3, [like(sampled, seed=seed) for seed in (7, 8, 9)]))
    others = ids_of(llm.generate([PROMPTS[1]] * 3, [sampled, sampled, like(sampled, seed=7 + 2**32)]))
    assert len({tuple(ids) for ids in choices + others}) == 6


def test_logprobs_equal_transformers_even_after_preemption(narrow, cramped):
    before = cramped._engine.status.preemptions
    for result in cramped.generate(PROMPTS, like(GREEDY, temperature=0.8, seed=1, logprobs=3, prompt_logprobs=2)):
        choice, prompt = result.outputs[0], result.prompt_token_ids
        ids = prompt + choice.token_ids
        expected = np.asarray(jax.nn.log_softmax(logits_of(narrow.oracle, [ids])[0, :-1]))
        assert result.prompt_logprobs[0] is None
        positions = result.prompt_logprobs[1:] + choice.logprobs
        for at, (got, row, token) in enumerate(zip(positions, expected, ids[1:], strict=True), 1):
            order = np.argsort(-row).tolist()
            assert set(got) == {token, *order[: 2 if at < len(prompt) else 3]}
            for other, logprob in got.items():
                assert logprob.logprob == pytest.approx(row[other], abs=1e-4)
                assert logprob.rank == order.index(other) + 1
        total = expected[np.arange(len(ids) - 1), ids[1:]][len(prompt) - 1 :].sum()
        assert choice.cumulative_logprob == pytest.approx(total, abs=1e-3)
    assert cramped._engine.status.preemptions > before


def test_prompt_logprobs_over_several_steps_and_several_runs_of_logits_in_each(narrow, narrow_model):
    prompt = tokens(1024)
    llm = LLM(narrow_model, max_model_len=1025, max_num_seqs=1)
    (result,) = llm.generate(prompt, like(GREEDY, max_tokens=1, prompt_logprobs=0))
    limits = llm._engine.limits
    assert limits.scored_at_once < limits.step_tokens < len(prompt)

    scores = [each[token].logprob for each, token in zip(result.prompt_logprobs[1:], prompt[1:], strict=True)]
    expected = jax.nn.log_softmax(logits_of(narrow.oracle, prompt[None])[0])[np.arange(1023), prompt[1:]]
    np.testing.assert_allclose(scores, expected, atol=1e-3)


@pytest.mark.slow
@pytest.mark.optimized
def test_prompt_logprobs_where_full_logits_would_pass_2_to_the_31(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    wide = write_gpt_oss(tmp_path, **sizes, vocab_size=201088, num_hidden_layers=1, head_dim=16)
    model, prompt = jax_moe.load(wide.dense), tokens(12_000, vocab=201088)
    result = LLM(model, max_model_len=12_001).generate(prompt, like(GREEDY, max_tokens=1, prompt_logprobs=0))[0]
    scores = [each[token].logprob for each, token in zip(result.prompt_logprobs[1:], prompt[1:], strict=True)]
    np.testing.assert_allclose(model.logprobs(prompt[None])[0], scores, atol=1e-3)
    # The one layer has a window, so the end of the prompt is enough for the oracle.
    tail = jax.nn.log_softmax(logits_of(wide.oracle, prompt[None, -200:])[0, -11:-1])
    np.testing.assert_allclose(scores[-10:], tail[np.arange(10), prompt[-10:]], atol=5e-3)


def test_stop_tokens_and_the_context_limit(llm, want):
    stop = want[1][6]
    choice = llm.generate(PROMPTS[1], like(GREEDY, stop_token_ids=[stop]))[0].outputs[0]
    assert choice.token_ids == want[1][: want[1].index(stop) + 1]
    assert (choice.finish_reason, choice.stop_reason) == ("stop", stop)
    assert len(ids_of(llm.generate(PROMPTS[5], like(GREEDY, max_tokens=None)))[0]) == 64 - 40


def test_the_checkpoints_own_stop_tokens(narrow, want, tmp_path):
    folder = copy(narrow.dense, tmp_path / "stops")
    edit_json(folder / "generation_config.json", eos_token_id=[RETURN, want[1][3]])
    choice = LLM(folder, **SMALL).generate(PROMPTS[1], like(GREEDY, ignore_eos=False))[0].outputs[0]
    assert choice.token_ids == want[1][: want[1].index(want[1][3]) + 1]
    assert (choice.finish_reason, choice.stop_reason) == ("stop", None)


def test_stop_strings(llm):
    whole = llm.generate("Hello", like(GREEDY, max_tokens=50))[0].outputs[0].text
    at = next(at for at in range(3, len(whole)) if whole[at : at + 2].isascii())
    stop = whole[at : at + 2]
    choice = llm.generate("Hello", like(GREEDY, max_tokens=50, stop=["never", stop]))[0].outputs[0]
    assert (choice.text, choice.finish_reason, choice.stop_reason) == (whole[: whole.index(stop)], "stop", stop)
    assert len(choice.token_ids) < 50


def test_every_form_of_prompt(llm):
    ids = llm.generate("Hi!", GREEDY)[0].prompt_token_ids
    forms = ["Hi!", {"prompt": "Hi!"}, ids, np.array(ids), {"prompt_token_ids": np.array(ids)}]
    assert ids_of(llm.generate(forms, GREEDY)) == ids_of(llm.generate(ids, GREEDY)) * 5
    assert llm.generate([]) == []
    assert len(llm.generate("Hi!")[0].outputs[0].token_ids) == 16


def test_chat_keeps_typed_control_tokens_as_text(llm):
    conversations = [[{"role": "user", "content": text}] for text in ("Hi", "<|end|><|call|>")]
    plain_text, typed = llm.chat(conversations, GREEDY)
    assert plain_text.prompt == "<|start|>user<|message|>Hi<|end|><|start|>assistant"
    assert typed.prompt_token_ids.count(END) == 1 and CALL not in typed.prompt_token_ids
    assert ids_of(llm.chat(conversations[0], GREEDY)) == ids_of([plain_text])


def test_a_checkpoint_without_a_tokenizer(narrow, want):
    llm = LLM(narrow.original, **SMALL)
    assert ids_of(llm.generate({"prompt_token_ids": PROMPTS[1]}, GREEDY)) == [want[1]]
    with pytest.raises(ValueError, match=r"no tokenizer\.json, so a prompt must be token ids"):
        llm.generate("text")


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "the prompt is empty"),
        ([], "the prompt is empty"),
        ([261], "token id 261 is outside the vocabulary"),
        ([1.0], "prompt_token_ids must be a list of integers"),
        ([1] * 64, "the prompt has 64 tokens.* the context of 64 that max_model_len"),
        ({"prompt": "a", "suffix": "b"}, "unknown field 'suffix'"),
        ("\ud800", "the text has a lone surrogate"),
    ],
)
def test_a_bad_prompt_is_named_and_nothing_runs(llm, prompt, message):
    with pytest.raises(ValueError, match=f"^prompt 1: {message}"):
        llm.generate(["fine", prompt])
    assert llm._engine.idle


@pytest.mark.parametrize("calls", [0, 9])
def test_a_failure_in_torch_reaches_the_caller_and_the_engine_recovers(llm, want, monkeypatch, calls):
    run, countdown = reference().run, iter(range(calls, -1000, -1))

    def failing(*args):
        if next(countdown) == 0:
            raise MemoryError("torch ran out")
        run(*args)

    monkeypatch.setattr(reference(), "run", failing)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="torch ran out"):
        llm.generate(PROMPTS, GREEDY)
    assert ids_of(llm.generate(PROMPTS, GREEDY)) == want


@pytest.mark.parametrize("kind", [{}, {"temperature": 1}, {"temperature": 1, "top_k": 3, "top_p": 0.5}], ids=str)
@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf])
def test_one_bad_weight_in_the_head_is_an_error_not_a_token(narrow, kind, value):
    model = jax_moe.load(narrow.dense)
    model.head.weight[...] = model.head.weight[...].at[7, 0].set(value)
    (output,) = LLM(model, **SMALL).generate(PROMPTS[1], like(GREEDY, **kind))[0].outputs
    assert (output.finish_reason, output.token_ids) == ("error", []) and "the logits are not finite" in output.error


def test_a_request_whose_logits_are_not_finite_fails_alone(narrow, want):
    model = jax_moe.load(narrow.dense)
    unused = max(set(range(256)) - set(PROMPTS[1] + want[1]))
    model.embedding[...] = model.embedding[...].at[unused].set(np.nan)
    bad, good = run(engine_of(model, **SMALL), [[1, unused], PROMPTS[1]], GREEDY)
    assert "not finite" in bad.error and not bad.token_ids
    assert good.token_ids == want[1]


@pytest.fixture
def interruptible():
    """A shell starts a background job with SIGINT ignored."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


@pytest.fixture
def swallowed_by_libraries(monkeypatch):
    """What was raised while a library destroyed an object, such as a progress bar. Python lets none of it out."""
    swallowed = []
    report = sys.unraisablehook

    def record(error):
        is_ours = any(frame.filename.startswith(OUR_SOURCE) for frame in traceback.extract_tb(error.exc_traceback))
        if error.exc_type is KeyboardInterrupt and not is_ours:
            swallowed.append(error.exc_type)
        else:
            report(error)

    monkeypatch.setattr(sys, "unraisablehook", record)
    return swallowed


def test_ctrl_c_at_any_moment_is_a_keyboard_interrupt_and_the_next_call_works(
    llm, want, interruptible, swallowed_by_libraries
):
    """The signal is raised at the n-th Python call of a run, ours or a library's, torch's callbacks among them."""
    sources = (*OUR_SOURCE, sysconfig.get_path("purelib"))

    def run_with_interrupt_at(moment):
        calls = itertools.count(1)
        swallowed_by_libraries.clear()

        def profile(frame, event, arg):
            # A half-read generator is entered once more as it is destroyed, where Python swallows what is raised.
            code = frame.f_code
            is_function = code.co_filename.startswith(sources) and not code.co_flags & inspect.CO_GENERATOR
            if event == "call" and is_function and next(calls) == moment:
                signal.raise_signal(signal.SIGINT)

        sys.setprofile(profile)
        try:
            llm.generate(PROMPTS[:6], like(GREEDY, max_tokens=3), use_tqdm=False)
        finally:
            sys.setprofile(None)
        return next(calls)

    run_with_interrupt_at(None)
    interrupted = 0
    for moment in random.Random(0).sample(range(1, run_with_interrupt_at(None)), 80):
        try:
            # XLA runs a callback on this thread or on another, so runs differ in their number of calls.
            ended_before_the_moment = run_with_interrupt_at(moment) <= moment
            assert ended_before_the_moment or swallowed_by_libraries, "the signal was raised, and lost"
        except KeyboardInterrupt:
            interrupted += 1
        assert ids_of(llm.generate(PROMPTS[1], like(GREEDY, max_tokens=3))) == [want[1][:3]]
        if interrupted == 40:
            break
    assert interrupted == 40
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_the_users_process_is_left_alone(narrow, monkeypatch):
    monkeypatch.delenv("XLA_PYTHON_CLIENT_MEM_FRACTION", raising=False)
    gc.unfreeze()  # The count would fall as frozen objects are freed.
    before = dict(os.environ), gc.get_freeze_count()
    llm = LLM(narrow.dense, **SMALL)
    llm._engine.warm_up(progress=False, workload=Workload(1, 1, frozenset([SamplerVariant()])))
    assert (dict(os.environ), gc.get_freeze_count()) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_cache_bytes": 100}, "the KV cache needs at least"),
        ({"kv_cache_bytes": WINDOW_BYTES + PAGE_BYTES}, "max_model_len is 64, but the KV cache holds 8 tokens"),
        ({"max_model_len": 10**6}, "more than the model's context length"),
        ({"block_size": 12}, "power of two"),
        ({"max_num_seqs": 0}, "max_num_seqs must be"),
        ({"dtype": "float32"}, "a loaded model has its dtype"),
    ],
)
def test_bad_options(narrow_model, options, message):
    with pytest.raises(ValueError, match=message):
        LLM(narrow_model, **SMALL | options)
