import os
import shutil
from importlib.metadata import version

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    if config.option.markexpr == "gpu":
        # Test processes share the card.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        # XLA picks matrix kernels by timing them, so two compilations of one step could round differently.
        os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_gpu_autotune_level=0"
    else:
        os.environ["JAX_PLATFORMS"] = "cpu"
        if config.option.markexpr != "granite":  # The small models spend their time in LLVM, not in running.
            os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_backend_optimization_level=0"
            if version("jaxlib").startswith("0.10."):  # Later releases have only the emitters that compile slowly.
                os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
            os.environ.setdefault("OMP_NUM_THREADS", "1")  # Torch's idle threads spin, on cores that other tests need.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if config.option.markexpr == "gpu":
        import jax

        if jax.default_backend() != "gpu":
            raise pytest.UsageError("-m gpu needs a GPU, and JAX sees none")
        for item in items:
            if item.get_closest_marker("any_device"):
                item.add_marker("gpu")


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
def model(tiny):
    import jax_moe

    return jax_moe.load(tiny.dense)


@pytest.fixture(scope="session")
def narrow_model(narrow):
    import jax_moe

    return jax_moe.load(narrow.dense)


@pytest.fixture(scope="session")
def wide(tmp_path_factory):
    """Four layers of the 20b shape."""
    from jax_moe.tools.bench import seeded

    folder = tmp_path_factory.mktemp("wide")
    seeded.write(folder, "20b", layers=4)
    yield folder
    shutil.rmtree(folder)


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
