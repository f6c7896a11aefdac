"""The flags of vLLM's that `serve` takes beside its own. `vllm_arguments` says what becomes of most of them."""

import argparse
import logging
import os
from typing import Any

from jax_moe import vllm_arguments
from jax_moe.cli import flags, launcher
from jax_moe.cli.spellings import split_at_end_of_flags, value_of
from jax_moe.validation import check_integer, flag_of

logger = logging.getLogger(__name__)

_EXCHANGES = {
    "auto": "auto",
    "deepep_high_throughput": "deepep",
    "naive": "all_to_all",
    "allgather_reducescatter": "all_to_all",
}
# They move the same tokens by other means, so ours can stand in.
_OTHER_EXCHANGES = (
    *("alltoall_batched", "deepep_low_latency", "deepep_v2", "mooncake_ep", "moonep", "nixl_ep", "passthrough", "pplx"),
    *("flashinfer_all2allv", "flashinfer_nvlink_one_sided", "flashinfer_nvlink_two_sided"),
    *("mori", "mori_high_throughput", "mori_low_latency"),
)
_SHORT_FLAGS = {
    "api_server_count": "-asc",
    "attention_config": "-ac",
    "compilation_config": "-cc",
    "data_parallel_address": "-dpa",
    "data_parallel_backend": "-dpb",
    "data_parallel_external_lb": "-dpe",
    "data_parallel_hybrid_lb": "-dph",
    "data_parallel_multi_port_external_lb": "-dpm",
    "data_parallel_rank": "-dpn",
    "data_parallel_rpc_port": "-dpp",
    "data_parallel_size_local": "-dpl",
    "data_parallel_start_rank": "-dpr",
    "decode_context_parallel_size": "-dcp",
    "diffusion_config": "-dc",
    "enable_expert_parallel": "-ep",
    "nnodes": "-n",
    "node_rank": "-r",
    "optimization_level": "-O",
    "pipeline_parallel_size": "-pp",
    "prefill_context_parallel_size": "-pcp",
    "quantization": "-q",
}
_OPPOSITES_OF_OURS = {
    "--disable-lora": "enable_lora",
    "--disable-prefix-caching": "enable_prefix_caching",
    "--no-parse-special-tokens": "parse_special_tokens",  # For a `false` in a config file.
}
_OWN_FLAGS = (
    *("all2all_backend", "data_parallel_size", "download_dir", "hf_token"),
    *("reasoning_parser", "served_model_name", "tensor_parallel_size"),
)
_INVARIANCE_VARIABLE = "VLLM_BATCH_INVARIANT"
# A shell may hold these for a vLLM beside us, so they are not refused.
_VARIABLES_THAT_CHANGE_ANSWERS = ("VLLM_GPT_OSS_HARMONY_SYSTEM_INSTRUCTIONS", "VLLM_SYSTEM_START_DATE")


class _Collect(argparse.Action):
    """Put the value in `args.vllm_values`, and the flag as it was spelt in `args.vllm_flags`, by argument name."""

    def __call__(self, parser: Any, args: argparse.Namespace, values: Any, option_string: str | None = None) -> None:
        if self.nargs == 0:
            values = self.const
        elif self.nargs == "+" and isinstance(values[0], list):  # It came as one JSON list.
            values = values[0]
        args.vllm_values = args.vllm_values | {self.dest: values}
        args.vllm_flags = args.vllm_flags | {self.dest: option_string}


def add(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("vLLM's flags", "docs/vllm.md says which others are accepted.")
    group.add_argument("--config", metavar="FILE", help="YAML that holds flags; those given here override it")
    group.add_argument("--tensor-parallel-size", "-tp", type=int, default=1, metavar="N", help="N times the ranks")
    group.add_argument(
        "--all2all-backend",
        choices=[*_EXCHANGES, *_OTHER_EXCHANGES],
        metavar="NAME",
        help="as --exchange; default: $VLLM_ALL2ALL_BACKEND",
    )
    group.add_argument("--download-dir", metavar="FOLDER", help="for hub models; default: $HF_HUB_CACHE")
    group.add_argument("--hf-token", nargs="?", metavar="TOKEN", help="for hub models; default: $HF_TOKEN")
    group.add_argument("--tool-call-parser", choices=["openai"], help="tool calls are always parsed")
    group.add_argument("--reasoning-parser", choices=["openai_gptoss"], help="reasoning is always parsed")
    for flag, name in _OPPOSITES_OF_OURS.items():
        group.add_argument(flag, action="store_false", dest=name, default=argparse.SUPPRESS, help=argparse.SUPPRESS)

    def collect(name: str, *spellings: str, **settings: Any) -> None:
        settings |= {"help": argparse.SUPPRESS, "default": argparse.SUPPRESS}
        group.add_argument(*spellings, dest=name, action=_Collect, **settings)

    parser.set_defaults(vllm_values={}, vllm_flags={}, batch_invariant=None)
    for name in (*vllm_arguments.RENAMED, *vllm_arguments.SPECULATIVE_KEYS):
        collect(name, flag_of(name), type={"kv_cache_memory_bytes": flags.size, "spec_model": str}.get(name, value_of))

    for name, rule in vllm_arguments.RULES.items():
        spellings = [flag_of(name), *_SHORT_FLAGS.get(name, "").split()]
        if rule.is_switch:
            opposites = [flag_of(each) for each in _opposites(name)]
            collect(name, *spellings, *(f"--no-{each[2:]}" for each in opposites), nargs=0, const=True)
            collect(name, flag_of(f"no_{name}"), *opposites, nargs=0, const=False)
        elif name not in _OWN_FLAGS:
            collect(name, *spellings, type=value_of, nargs="+" if rule.is_list else None)


def _opposites(name: str) -> list[str]:
    """Return `disable_x` for `enable_x`, and the reverse."""
    verb, _, rest = name.partition("_")
    return {"enable": [f"disable_{rest}"], "disable": [f"enable_{rest}"]}.get(verb, [])


def resolve(args: argparse.Namespace) -> None:
    """Refuse the flags that ask for what we lack, and turn those that we obey into our own."""
    # The hub's client reads these once, when it is first imported.
    for variable, value in {"HF_HUB_CACHE": args.download_dir, "HF_TOKEN": args.hf_token}.items():
        if value:
            os.environ[variable] = value

    _translate(args)
    ignored = [args.vllm_flags[name] for name in vllm_arguments.without_effect(args.vllm_values)]
    ignored += _choose_exchange(args)
    _multiply_ranks(args)
    is_invariant_by_variable = args.batch_invariant is None and is_on(_INVARIANCE_VARIABLE)
    args.batch_invariant = args.batch_invariant or is_invariant_by_variable

    if launcher.local_ranks(args) == 1:  # Otherwise rank 0 logs this.
        vllm_arguments.log_without_effect(ignored)
        if is_invariant_by_variable:
            logger.info("%s turns --batch-invariant on", _INVARIANCE_VARIABLE)
        for variable in _VARIABLES_THAT_CHANGE_ANSWERS:
            if os.environ.get(variable, "") not in ("", "0"):
                logger.warning("%s is set, but jax-moe does not obey it", variable)


def is_on(variable: str) -> bool:
    value = os.environ.get(variable, "").strip().lower()
    if value not in ("", "0", "false", "1", "true"):
        raise ValueError(f"{variable} must be 0 or 1, not {value!r:.80}")
    return value in ("1", "true")


def _translate(args: argparse.Namespace) -> None:
    def checkpoint() -> vllm_arguments.Checkpoint:
        from jax_moe.checkpoint.reader import Checkpoint

        return Checkpoint(args.model, args.revision)

    true_anyway = {
        "data_parallel_size_local": args.data_parallel_size or 1,
        "tokenizer": args.model,
        "tokenizer_revision": args.revision or "main",
    }
    theirs = {name: value for name, value in args.vllm_values.items() if value != true_anyway.get(name)}
    ours = {name: getattr(args, name) for name in (*vllm_arguments.RENAMED.values(), "speculative_config")}
    vars(args).update(vllm_arguments.translate(ours | theirs, ours, checkpoint, flag_of))


def _choose_exchange(args: argparse.Namespace) -> list[str]:
    """Set `args.exchange` from vLLM's name for it. Return the setting, if it has no effect."""
    setting = "--all2all-backend" if args.all2all_backend else "VLLM_ALL2ALL_BACKEND"
    name = args.all2all_backend or os.environ.get(setting)
    if not name:
        return []
    if args.exchange != "auto" or name in _OTHER_EXCHANGES:
        return [f"{setting}={name}"]
    if name not in _EXCHANGES:
        raise ValueError(f"{setting}={name} names no exchange: choose from {', '.join(_EXCHANGES)}")
    args.exchange = _EXCHANGES[name]
    return []


def _multiply_ranks(args: argparse.Namespace) -> None:
    """Turn `--tensor-parallel-size` into more ranks, so that the job takes as many GPUs as it would in vLLM."""
    factor = args.tensor_parallel_size
    check_integer("--tensor-parallel-size", factor, 1, launcher.MAX_RANKS)
    if factor == 1:
        return

    args.data_parallel_size = factor * (1 if args.data_parallel_size is None else args.data_parallel_size)
    launcher.local_ranks(args)
    logger.info(
        "--tensor-parallel-size %d runs %d ranks that %s; each has its own requests, attention and KV cache",
        factor,
        args.data_parallel_size,
        f"share the experts in groups of {args.expert_parallel_size}"
        if args.expert_parallel_size
        else "share the experts",
    )
    words, rest = split_at_end_of_flags(args.argv)
    args.argv = [*words, "--tensor-parallel-size=1", *rest]  # The ranks that we start are told the product.
