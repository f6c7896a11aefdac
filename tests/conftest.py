import gc
import os
import runpy
import shutil
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# One worker runs each of these whole, so that it builds the fixtures and traces the programs only once.
# The longest start first. The other files follow one by one, so that the workers end together.
GROUPS = (
    "distributed",
    "server",
    "engine",
    "cli",
    "checkpoint",
    "test_examples.py",
    "model",
    "test_docs.py",
    "tools",
    "ops",
    "tinker",
)


def pytest_configure(config):
    os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"  # The Agents SDK would send its traces to OpenAI.
    os.environ["USE_HUB_KERNELS"] = "0"  # Beside Triton, `transformers` would download kernels for MXFP4 and run them.
    if config.option.markexpr == "gpu":
        # Test processes share the card.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        # XLA picks matrix kernels by timing them, so two compilations of one step could round differently.
        os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_gpu_autotune_level=0"
    else:
        os.environ["JAX_PLATFORMS"] = "cpu"
    if _is_quick_run(config):
        _save_time_in_every_process()


def _is_quick_run(config):
    """Its tests spend their time in imports and in LLVM, not in running."""
    return config.option.markexpr not in ("gpu", "granite", "slow")


def _save_time_in_every_process():
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # Torch's idle threads spin, on cores that other tests need.
    # XLA's large temporaries are new memory at each call. In huge pages, they take far fewer faults.
    os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")  # It reaches only new processes, such as workers.

    # Each part of a program costs LLVM a start of its own, and no core is free to compile it meanwhile.
    os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_cpu_parallel_codegen_split_count=1"
    if version("jaxlib").startswith("0.10."):  # Later releases have only the emitters that compile slowly.
        os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"

    startup = Path(__file__).parent / "support/startup"
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(startup)]))
    runpy.run_path(str(startup / "sitecustomize.py"))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Optimizing pays for programs that loop over the real vocabulary. This precedes the fixtures, which compile."""
    if _is_quick_run(item.config):
        import jax

        pays = "harmony_model" in item.fixturenames or item.get_closest_marker("optimized")
        jax.config.update("jax_disable_most_optimizations", not pays)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if config.option.markexpr == "gpu":
        import jax

        if jax.default_backend() != "gpu":
            raise pytest.UsageError("-m gpu needs a GPU, and JAX sees none")
        for item in items:
            if item.get_closest_marker("any_device"):
                item.add_marker("gpu")
    elif _is_quick_run(config):
        places = {group: place for place, group in enumerate(GROUPS)}
        items.sort(key=lambda item: places.get(_group_of(item), len(places)))
        for item in items:
            item.add_marker(pytest.mark.xdist_group(_group_of(item)))


def _group_of(item):
    if "harmony_model" in item.fixturenames:  # It takes long to build, and the server's tests use it most.
        return "server"
    path = item.path.relative_to(Path(__file__).parent)
    return path.parts[0] if path.parts[0] in GROUPS else path.as_posix()


@pytest.fixture(scope="module", autouse=True)
def _older_objects_frozen(pytestconfig):
    """Else each `gc.collect()` walks all that earlier files have imported and compiled, which takes seconds."""
    if _is_quick_run(pytestconfig):
        gc.collect()
        gc.freeze()


@pytest.fixture(scope="module")
def few_shapes():
    """A CPU's engines pad more and compile less. For files that use an engine, and test none of its shapes."""
    from jax_moe.engine.limits import Ladder
    from jax_moe.engine.sizing import DEFAULTS

    ladders = {"token_ladder": Ladder((1, 64), 448), "request_ladder": Ladder((1,), 512)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(DEFAULTS, "cpu", DEFAULTS["cpu"]._replace(**ladders))
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A small GPT-OSS with the published window and RoPE, in all three layouts."""
    from tests.support import checkpoints

    return checkpoints.write_gpt_oss(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def narrow(tmp_path_factory):
    """The same with a window of 6, so that short prompts cross many windows and pages."""
    from tests.support import checkpoints

    return checkpoints.write_gpt_oss(tmp_path_factory.mktemp("narrow"), sliding_window=6, num_hidden_layers=2)


@pytest.fixture(scope="session")
def small_heads(tmp_path_factory):
    """As `narrow`, for tests that run thousands of steps on a CPU, where attention takes most of a step."""
    from tests.support import checkpoints

    sizes = {"sliding_window": 6, "num_hidden_layers": 2, "head_dim": 8}
    return checkpoints.write_gpt_oss(tmp_path_factory.mktemp("small_heads"), **sizes)


@pytest.fixture(scope="session")
def model(tiny):
    import jax_moe

    return jax_moe.load(tiny.dense)


@pytest.fixture(scope="session")
def narrow_model(narrow):
    import jax_moe

    return jax_moe.load(narrow.dense)


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    """`openai-harmony` on OpenAI's own vocabulary file, as an oracle."""
    import openai_harmony

    from tests.support.vocabulary import o200k

    folder = tmp_path_factory.mktemp("o200k")
    (folder / "o200k_base.tiktoken").write_bytes(o200k())
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIKTOKEN_ENCODINGS_BASE", str(folder))
        return openai_harmony.load_harmony_encoding("HarmonyGptOss")


@pytest.fixture(scope="session")
def harmony_model(tmp_path_factory):
    """A very small GPT-OSS with the real vocabulary. Its generation config lacks <|call|>, as old copies do."""
    import jax_moe
    from tests.support import checkpoints, vocabulary

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 201088}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    folder = checkpoints.write_gpt_oss(tmp_path_factory.mktemp("harmony"), **sizes, **heads, eos_token_id=200002).dense
    vocabulary.write_harmony_tokenizer(folder, vocabulary.o200k())
    return jax_moe.load(folder)


@pytest.fixture(scope="session")
def harmony_llm(harmony_model):
    import jax_moe
    from tests.support.harmony import SIZES

    return jax_moe.LLM(harmony_model, **SIZES)


@pytest.fixture(scope="session")
def harmony_server(harmony_model):
    import jax_moe
    from tests.support.harmony import SIZES
    from tests.support.servers import running

    with running(jax_moe.LLM(harmony_model, **SIZES)._engine) as remote:
        yield remote


@pytest.fixture(scope="session")
def harmony_grammars(harmony_model):
    from jax_moe.text.grammar.matcher import Grammars

    return Grammars(harmony_model.tokenizer, harmony_model.config.vocab_size)


@pytest.fixture
def script(library, harmony_grammars, monkeypatch):
    """`script(*replies)` makes every engine say those, and then repeat the last. Returns a list that gets prompts."""
    from tests.support.script import Script

    scripted = Script(harmony_grammars)
    scripted.install(monkeypatch)

    def say(*texts):
        return scripted.say([library.encode(text + "<|end|>Never said.", allowed_special="all") for text in texts])

    return say


@pytest.fixture(scope="session")
def wide(tmp_path_factory):
    """Four layers of the 20b shape."""
    from jax_moe.tools.weights import seeded

    folder = tmp_path_factory.mktemp("wide")
    seeded.write(folder, "20b", layers=4)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def trained(pytestconfig):
    """The folder of a small GPT-OSS that is trained on a GPU."""
    from tests.support.trained import train_once

    return train_once(pytestconfig.cache)


@pytest.fixture(scope="session")
def deepep(pytestconfig):
    """Ranks that share a GPU need it, since NCCL refuses them. Ranks on a CPU do not."""
    if pytestconfig.option.markexpr == "gpu" and find_spec("deep_ep") is None:
        pytest.skip("DeepEP is not installed")


@pytest.fixture
def fp8_calls(monkeypatch):
    """The count of tokens of each call in which Python launches the experts' FP8 kernels for a pair or more."""
    from bridge.kernels.fp8 import forward

    seen = []
    run = forward.run

    def counted(spec, tokens, weights, out, scratch):
        if out is not tokens.x:  # Only the warm-up, which has no pairs, writes over its input.
            seen.append(spec.tokens)
        run(spec, tokens, weights, out, scratch)

    monkeypatch.setattr(forward, "run", counted)
    return seen


@pytest.fixture
def entries(monkeypatch):
    """One item for each time that Python runs the experts."""
    from bridge.kernels import select

    ogs = select.ogs()
    seen = []
    run = ogs.run

    def counted(spec, tokens, weights, out, scratch):
        seen.append({"x": tokens.x.data_ptr(), "weight": weights[0].weight.data_ptr(), "out": out.data_ptr()})
        run(spec, tokens, weights, out, scratch)

    monkeypatch.setattr(ogs, "run", counted)
    return seen
