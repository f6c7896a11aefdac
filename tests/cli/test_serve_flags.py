"""What `jax-moe serve` makes of its command line, and of vLLM's."""

import json
import logging
import shlex
import shutil
import socket
import sys

import pytest

from jax_moe import cli
from jax_moe.cli import flags, launcher
from jax_moe.cli.serve import arguments
from jax_moe.engine.options import EngineOptions
from tests.support.processes import ROOT, script

# The settings of vLLM's recipes for GPT-OSS on Hopper, from vllm-project/recipes at 8959cf6.
HOPPER = """
no-enable-prefix-caching: true
max-cudagraph-capture-size: 2048
max-num-batched-tokens: 8192
stream-interval: 20
"""
HEAD = {"model": "nvidia/gpt-oss-120b-Eagle3-v3", "num_speculative_tokens": 7, "method": "eagle3"}
EAGLE3 = f"speculative-config: '{json.dumps(HEAD | {'draft_tensor_parallel_size': 1})}'"
OF_HOPPER = {"enable_prefix_caching": False, "max_num_batched_tokens": 8192}
NGRAM = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("VLLM_ALL2ALL_BACKEND", raising=False)
    for name, text in {
        "hopper": HOPPER,
        "eagle3": HOPPER + EAGLE3,
        "blackwell": HOPPER + "kv-cache-dtype: fp8",
        "nested": "speculative_config:\n  method: ngram\n  num_speculative_tokens: 3\nenable_prefix_caching: false",
        "server": "model: theirs\nport: 1\nenable-lora: false\nseed: null\napi-key: [secret, other]",
        "empty": "",
        "digits": "api-key: [0123, 1_0]\nrevision: 1.10\nserved-model-name: 3.10",
        "keyless": "api-key:",
        "no-keys": "api_key: []",
        "list": "- port",
        "broken": "port: [",
        "misspelt": "max-model-length: 9",
        "spaced": "port: 1\ngreeting: good day",
        "dotted": "speculative-config.method: ngram\nspeculative-config.num_speculative_tokens: 3",
    }.items():
        (tmp_path / f"{name}.yaml").write_text(text)


@pytest.fixture
def log(caplog, monkeypatch):
    """The command takes over our logger, so an earlier test may have cut it off from pytest's."""
    monkeypatch.setattr(logging.getLogger("jax_moe"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("jax_moe"), "propagate", False)
    caplog.set_level(logging.INFO, "jax_moe")
    return caplog


def resolved(line):
    args = cli.parse(["serve", *shlex.split(line)])
    arguments.resolve(args)
    return args


@pytest.mark.parametrize(
    ("line", "ranks", "options"),
    [
        # The recipes' lines.
        ("", 1, {}),
        ("--tensor-parallel-size 4", 4, {}),
        ("--config hopper.yaml --tensor-parallel-size 1", 1, OF_HOPPER),
        ("--config eagle3.yaml --tensor-parallel-size 8", 8, OF_HOPPER | {"speculative_config": HEAD}),
        ("--tool-call-parser openai --enable-auto-tool-choice", 1, {}),
        (
            "--gpu-memory-utilization 0.95 --max-num-batched-tokens 1024",
            1,
            {"gpu_memory_utilization": 0.95, "max_num_batched_tokens": 1024},
        ),
        (
            "--tensor_parallel_size 8 --max-model-len 131072 --max-num-seqs 128 --no-enable-prefix-caching",
            8,
            {"max_model_len": 131072, "max_num_seqs": 128, "enable_prefix_caching": False},
        ),
        # Other names and spellings.
        ("-tp 2 -dp 3 -ep -pp 1 -dpl 3", 6, {}),
        (
            "--max-model-len 32k --max-num-batched-tokens 8K",
            1,
            {"max_model_len": 32000, "max_num_batched_tokens": 8192},
        ),
        ("--max-model-len auto --kv-cache-memory-bytes 4.1g", 1, {"kv_cache_bytes": 4_100_000_000}),
        ("--max-model-len -1 --device-memory-utilization 0.5", 1, {"gpu_memory_utilization": 0.5}),
        ("--disable-prefix-caching --enable-lora", 1, {"enable_prefix_caching": False, "enable_lora": True}),
        ("--speculative_config.method ngram --speculative-config.num_speculative_tokens=3", 1, NGRAM),
        ("-sc.method=ngram -sc.num_speculative_tokens 3", 1, NGRAM),
        ("--spec-method ngram --spec-tokens 3", 1, NGRAM),
        ("--config dotted.yaml", 1, NGRAM),
        ("--config=nested.yaml", 1, NGRAM | {"enable_prefix_caching": False}),
        ("--max-num-batched-tokens 7 --enable-prefix-caching --config hopper.yaml", 1, {"max_num_batched_tokens": 7}),
        # These ask for what is so anyway.
        ("--config empty.yaml --kv-cache-dtype auto --generation-config vllm --tokenizer m --no-headless", 1, {}),
        ("--kv-cache-dtype bfloat16 --chat-template-content-format string", 1, {"kv_cache_dtype": "bfloat16"}),
        ("""-ac.backend FLASH_ATTN --allowed-methods '["*"]' --cpu-offload-gb 0 -q None --hf-overrides {}""", 1, {}),
    ],
)
def test_launch_lines(line, ranks, options):
    args = resolved(f"m {line}")
    assert (args.model, launcher.local_ranks(args)) == ("m", ranks)
    assert flags.engine_options(args) == EngineOptions(**options)


def test_one_line_names_the_flags_without_effect(log):
    args = resolved(
        "--config hopper.yaml --cudagraph-capture-sizes 1 2 --disable-uvicorn-access-log m --disable-log-requests -O3 "
        "--disable_custom_all_reduce -cc.pass_config.fuse=True -cc.ops+ a,b --all2all-backend pplx -pp 1"
    )
    assert (args.model, args.exchange) == ("m", "auto")
    assert log.messages == [
        "These settings of vLLM's have no effect here: --max-cudagraph-capture-size, --stream-interval, "
        "--cudagraph-capture-sizes, --disable-uvicorn-access-log, --disable-log-requests, -O, "
        "--disable-custom-all-reduce, -cc, --all2all-backend=pplx"
    ]


def test_the_ranks_of_a_tensor_parallel_size_do_not_multiply_again(log):
    parent = resolved("m -tp 2 -dp 2 --swap-space 4")
    rank = resolved(f"{shlex.join(parent.argv[1:])} --coordinator-address=h:1 --data-parallel-size=4 --process-id=0")
    assert (rank.data_parallel_size, launcher.local_ranks(rank)) == (4, 1)

    ranks, ignored = log.messages
    assert ranks.startswith("--tensor-parallel-size 2 runs 4 ranks that share the experts;")
    assert ignored.endswith(": --swap-space")


def test_the_command_line_overrides_a_config_whose_keys_stay_off_the_ranks_command_lines():
    assert resolved("--config server.yaml").model == "theirs"
    args = resolved("ours --config server.yaml --port 2")
    assert (args.model, args.port, args.api_key) == ("ours", 2, ["secret", "other"])
    assert "secret" not in " ".join(args.argv)


def test_a_configs_values_stay_as_they_are_written():
    args = resolved("m --config digits.yaml")
    assert (args.api_key, args.revision, args.served_model_name) == (["0123", "1_0"], "1.10", ["3.10"])


def test_the_recipe_for_blackwell_gets_its_fp8_cache():
    assert resolved("m --config blackwell.yaml").kv_cache_dtype == "fp8"


def test_vllms_variables(monkeypatch, log):
    monkeypatch.setenv("VLLM_ALL2ALL_BACKEND", "deepep_high_throughput")
    line = "m --tensor_parallel_size 1 --data-parallel-size 2 --enable-expert-parallel --no-enable-prefix-caching"
    assert resolved(line).exchange == "deepep"
    assert resolved(f"{line} --all2all-backend naive").exchange == "all_to_all"

    monkeypatch.setenv("VLLM_SYSTEM_START_DATE", "2001-02-03")
    assert resolved("m --exchange all_to_all").exchange == "all_to_all"
    assert log.messages[0].endswith("no effect here: VLLM_ALL2ALL_BACKEND=deepep_high_throughput")
    assert log.messages[1] == "VLLM_SYSTEM_START_DATE is set, but jax-moe does not obey it"

    assert not resolved("m").batch_invariant
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    assert resolved("m").batch_invariant and not resolved("m --no-batch-invariant").batch_invariant
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "banana")
    with pytest.raises(ValueError, match="VLLM_BATCH_INVARIANT must be 0 or 1, not 'banana'"):
        resolved("m")
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "false")
    assert not resolved("m").batch_invariant

    monkeypatch.setenv("VLLM_ALL2ALL_BACKEND", "deep")
    with pytest.raises(ValueError, match="VLLM_ALL2ALL_BACKEND=deep names no exchange"):
        resolved("m")


def test_a_hub_model_is_found_in_the_download_dir(narrow, tmp_path):
    repository = tmp_path / "downloads/models--some--model"
    shutil.copytree(narrow.mxfp4, repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)

    code = """
        from jax_moe import cli
        line = "serve some/model --download-dir downloads --hf-token t --quantization mxfp4"
        cli.serve.arguments.resolve(cli.parse(line.split()))
        import huggingface_hub
        print(huggingface_hub.get_token())
    """
    assert script(code, HF_HUB_OFFLINE="1") == "t\n"


def test_flags_that_depend_on_the_checkpoint(narrow, tmp_path):
    resolved(f"{narrow.mxfp4} --quantization mxfp4 --generation-config auto")
    with pytest.raises(ValueError, match="--quantization asks for MXFP4, which this checkpoint is not"):
        resolved(f"{narrow.dense} --quantization mxfp4")

    shutil.copytree(narrow.mxfp4, "warm")
    (tmp_path / "warm/generation_config.json").write_text('{"temperature": 0.6, "top_p": 1.0}')
    with pytest.raises(ValueError, match=r"--generation-config must be 'vllm' .* sets temperature:"):
        resolved("warm --generation-config auto")


def test_lora_modules_as_json():
    args = resolved("""m --lora-modules a=x=1 '{"name": "b", "path": "y=2", "base_model_name": "m"}'""")
    assert (args.lora_modules, args.enable_lora) == ({"a": "x=1", "b": "y=2"}, True)


@pytest.mark.parametrize("line", ["--tool-server demo", "-pp 2", "--nnodes 2", "--headless"])
def test_the_recipes_that_are_refused_need_what_the_docs_list_as_missing(line):
    with pytest.raises(ValueError, match=r"^--") as refusal:
        resolved(f"m {line}")
    _, missing = (ROOT / "docs/vllm.md").read_text().split("## What is missing")
    assert f"`{str(refusal.value).split()[0]}" in missing


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--kv-cache-dtype-skip-layers 0", "is not supported: every layer's cache has the same dtype"),
        ("--quantization fp8", "--quantization must be 'mxfp4' or"),
        ("--load-format dummy", "--load-format must be 'auto' or"),
        ("--tokenizer other", "--tokenizer is not supported"),
        ("--ssl-keyfile key.pem", "--ssl-keyfile is not supported"),
        ("--disable-sliding-window", "--disable-sliding-window is not supported"),
        ("--override-generation-config.temperature 0.5", "--override-generation-config is not supported"),
        ("-ac.backend X -ac.use_non_causal true", "--attention-config is not supported"),
        ("--tool-call-parser hermes", "--tool-call-parser: invalid choice: 'hermes'"),
        ("--tensor_parallel_size=0", "--tensor-parallel-size must be an integer from 1"),
        ("-tp 2 -dp 0", "--data-parallel-size must be from 1"),
        ("--max-model-len 32kb", "--max-model-len: invalid length value: '32kb'"),
        ("--kv-cache-bytes 1G --kv-cache-memory-bytes 2G", "--kv-cache-memory-bytes or --kv-cache-bytes, not both"),
        ("-cc.level", "-cc.level needs a value"),
        ("-cc.a 1 -cc.a.b 2", "a has a value already"),
        ("--config keyless.yaml", "api-key is empty"),
        ("--config no-keys.yaml", "api_key is empty"),
        ("--config none.yaml", "none.yaml is not a file"),
        ("--config list.yaml", "list.yaml must hold lines such as"),
        ("--config broken.yaml", "broken.yaml is not valid YAML"),
        ("--config misspelt.yaml", "misspelt.yaml has the key 'max-model-length', which is not a flag"),
        ("--config spaced.yaml", "spaced.yaml has the key 'greeting'"),
        ("--config empty.yaml --config=hopper.yaml", "give --config only once"),
        ("--model other", "give the model once"),
        ("--port=PORT", "cannot listen on 127.0.0.1, port"),
        ("--allowed-origins localhost:3000/app", "--allowed-origins takes * or origins"),
        ('--allowed-origins ["*"] --chat-template=none.jinja', "is neither a file nor Jinja"),
        ("--api-key=", "--api-key is empty"),
        ("--lora-modules adapter", "--lora-modules takes NAME=PATH"),
        ('--lora-modules {"name":"a","path":3}', "--lora-modules takes NAME=PATH"),
        ("--lora-modules a=one a=other", "the name 'a' is taken"),
        ("--lora-modules a=one --no-enable-lora", "contradicts --no-enable-lora"),
    ],
)
def test_flags_that_are_refused_by_name(capsys, line, message):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SystemExit, match=r"[12]"):
        sys.exit(cli.main(["serve", "nowhere", *line.replace("PORT", str(taken.getsockname()[1])).split()]))
    assert message in capsys.readouterr().err
