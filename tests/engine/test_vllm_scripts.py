"""What scripts that were written for vLLM pass to `LLM`."""

import pytest
import transformers

from jax_moe import LLM, SamplingParams
from tests.support.checkpoints import END, SMALL, greedy_of, ids_of

GREEDY = {"temperature": 0, "max_tokens": 4}


@pytest.fixture(scope="module")
def llm(narrow):
    options = {"tensor_parallel_size": 1, "trust_remote_code": True, "revision": "main", "dtype": "auto"}
    options |= {"pipeline_parallel_size": 1, "quantization": None, "swap_space": 4, "disable_log_stats": True}
    return LLM(model=str(narrow.dense), parse_special_tokens=True, **options, **SMALL)


def test_arguments_that_are_renamed_or_depend_on_the_checkpoint(narrow, narrow_model):
    with pytest.raises(ValueError, match="kv_cache_bytes must be an integer from 1"):
        LLM(narrow.mxfp4, max_model_len=-1, quantization="mxfp4", kv_cache_memory_bytes=0)
    with pytest.raises(ValueError, match="quantization asks for MXFP4, which this checkpoint is not"):
        LLM(narrow.dense, quantization="mxfp4")
    with pytest.raises(ValueError, match="this model is loaded already"):
        LLM(narrow_model, quantization="mxfp4")


def test_a_prompt_that_the_script_has_templated(llm, narrow, narrow_model, caplog):
    theirs = transformers.AutoTokenizer.from_pretrained(narrow.dense)
    text = theirs.apply_chat_template([{"role": "user", "content": "Hi"}], add_generation_prompt=True, tokenize=False)
    assert ids_of(llm.generate(text, SamplingParams(**GREEDY))) == [greedy_of(narrow.oracle, theirs.encode(text), 4)]

    assert END not in LLM(narrow_model, **SMALL)._encoder.text(text).token_ids
    assert "parse_special_tokens" in caplog.text


def test_tokens_without_text(llm, narrow):
    (choice,) = llm.generate([5, 6], SamplingParams(**GREEDY, detokenize=False))[0].outputs
    assert (choice.text, choice.token_ids) == ("", greedy_of(narrow.oracle, [5, 6], 4))


def test_sleep_by_level_and_wake_up_by_tag(llm, narrow):
    llm.sleep(level=1)
    with pytest.warns(UserWarning, match="frees only the KV cache"):
        llm.sleep(level=2)
    llm.wake_up(tags=["weights"])
    with pytest.raises(ValueError, match="asleep"):
        llm.generate([5, 6])

    llm.wake_up(tags=["kv_cache"])
    assert ids_of(llm.generate([5, 6], SamplingParams(**GREEDY))) == [greedy_of(narrow.oracle, [5, 6], 4)]


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"tensor_parallel_size": 2}, ValueError, "tensor_parallel_size must be 1, not 2: for several GPUs"),
        ({"kv_cache_dtype": "fp8_e5m2"}, ValueError, "must be auto or fp8, not 'fp8_e5m2'"),
        ({"max_model_length": 9}, TypeError, "no argument 'max_model_length'"),
    ],
)
def test_what_we_lack_is_refused_by_name(arguments, kind, message):
    with pytest.raises(kind, match=message):
        LLM("nowhere", **arguments)
