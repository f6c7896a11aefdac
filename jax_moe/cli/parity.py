"""Compare a model with `transformers`, layer by layer and on the logits. Fails if they differ."""

import argparse
import itertools
import random
from typing import TYPE_CHECKING

from jax_moe.cli import flags, process
from jax_moe.engine.options import EngineOptions
from jax_moe.tools.lossy import LOSSY_OPTIONS, lossy_settings
from jax_moe.validation import flag_of

if TYPE_CHECKING:
    from jax_moe.checkpoint.reader import Checkpoint
    from jax_moe.tools.parity import LogitsError, PartError, Tolerance

_TEXT = (
    "A mixture-of-experts model sends each token to a few of its many feed-forward networks. In 1991 the idea was a "
    "way to divide a task among small learners; today it lets a model with 117 billion weights use 5 billion a token.\n"
    "def route(logits, k):\n    return sorted(range(len(logits)), key=lambda i: -logits[i])[:k]\n"
    "Der Zug nach München fährt um 7:45 Uhr ab. ¿Cuántos kilómetros hay entre Lima y Quito? 2 + 2 * 3 = 8.\n"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help="a folder or a hub id")
    parser.add_argument("--reference", help="the Hugging Face checkpoint that transformers runs; default: --model")
    parser.add_argument("--tokens", type=int, default=300, metavar="N", help="default: 300, more than two windows")
    parser.add_argument("--tolerance", type=float, help="of a layer's error; default: 0.001, or 0.05 in bfloat16")
    for name in LOSSY_OPTIONS:
        parser.add_argument(flag_of(name), choices=("auto", "fp8"), default="auto", help="also report fp8's KL")
    flags.add_model_flags(parser)


def run(args: argparse.Namespace) -> None:
    from bridge.tools import oracle
    from jax_moe.checkpoint import loading
    from jax_moe.checkpoint.reader import Checkpoint
    from jax_moe.ops.select import kernels_for
    from jax_moe.tools import parity

    checkpoint = Checkpoint(args.model)
    reference = Checkpoint(args.reference or args.model)
    _check_reference(checkpoint, reference)
    if not 1 <= args.tokens <= checkpoint.config.context_length:
        raise ValueError(f"--tokens must be from 1 to {checkpoint.config.context_length}")
    tokens = _sample_tokens(reference, args.tokens)

    options = flags.engine_options(args)
    options.invariance_for(args.batch_invariant)
    if not process.expects_gpu():  # Loading would refuse --batch-invariant too, but only after the slow reference pass.
        kernels_for(args.batch_invariant, loading.compute_dtype(args.dtype), checkpoint.config.head_dim, args.backend)
    if options.has_fp8_activations:
        _check_fp8_experts(checkpoint, args)

    reference.weights()  # Fetches them, and names what is wrong with them.
    # Theirs first, while JAX has not yet taken the device's memory.
    theirs = oracle.trace(reference.folder, tokens, None if args.dtype == "auto" else args.dtype)
    model = loading.build(checkpoint, args.dtype, args.backend, batch_invariant=args.batch_invariant)

    tolerance = parity.TOLERANCES[model.dtype.name]
    if args.tolerance is not None:
        tolerance = tolerance._replace(error=args.tolerance)
    parts = list(parity.compare_parts(model, tokens, theirs))
    logits = parity.compare_logits(parity.exact_logits(model, tokens), theirs)
    _print_report(parts, logits, tolerance, model.dtype.name)
    for name, value in lossy_settings(options).items():
        lossy = parity.compare_logits(parity.lossy_logits(model, tokens, EngineOptions.among({name: value})), theirs)
        figures = f"KL {lossy.kl:.2e}, top-1 agreement {lossy.top_1:.1%}"
        print(f"with {flag_of(name)} {value}, which no tolerance judges: {figures}")

    for part in parts:
        if not part.within(tolerance):
            raise ValueError(f"{part.name} is the first part that differs from transformers")
    if not logits.kl <= tolerance.kl:  # Written so that NaN fails.
        raise ValueError("every part is within the tolerance, but the logits differ from those of transformers")
    print("parity holds")


def _check_reference(checkpoint: "Checkpoint", reference: "Checkpoint") -> None:
    if checkpoint.adapter or reference.adapter:
        raise ValueError("parity takes no PEFT adapter: give its base model, or merge it first")
    if not reference.opens_in_transformers:
        raise ValueError(f"transformers cannot read {reference.name}: give its Hugging Face form as --reference")

    for name in ("windows", "hidden_size", "vocab_size"):
        if getattr(checkpoint.config, name) != getattr(reference.config, name):
            raise ValueError(f"{checkpoint.name} and {reference.name} are not of the same architecture")


def _check_fp8_experts(checkpoint: "Checkpoint", args: argparse.Namespace) -> None:
    from bridge.kernels import check_activation_dtype, most_small_batch_pairs, resolve_backend

    most_exact = most_small_batch_pairs(checkpoint.config.num_experts) // checkpoint.config.top_k
    if args.tokens <= most_exact:
        raise ValueError(f"--moe-activation-dtype fp8 needs --tokens above {most_exact}: a smaller step stays exact")
    if not process.expects_gpu():  # With a GPU, this would start JAX before the reference has run.
        check_activation_dtype("fp8", resolve_backend(args.backend), args.batch_invariant)


def _sample_tokens(reference: "Checkpoint", count: int) -> list[int]:
    if not reference.tokenizer.available:
        return random.Random(0).choices(range(reference.config.vocab_size), k=count)

    text = reference.tokenizer.encode(_TEXT, whole_prompt=False)
    return list(itertools.islice(itertools.cycle(text), count))


def _print_report(parts: list["PartError"], logits: "LogitsError", tolerance: "Tolerance", dtype: str) -> None:
    print(f"{'part':<10}{'relative error':>16}{'largest error':>16}{'router flips':>16}")
    for part in parts:
        flips = "" if part.flips is None else f"{part.flips:.1%}"
        print(f"{part.name:<10}{part.error:>16.2e}{part.largest_error:>16.2e}{flips:>16}")

    print(f"logits: largest error {logits.largest_error:.2e}, KL {logits.kl:.2e}, top-1 agreement {logits.top_1:.1%}")
    print(f"tolerance in {dtype}: error {tolerance.error:g}, flips {tolerance.flips:.0%}, KL {tolerance.kl:g}")
