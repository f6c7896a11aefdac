"""The cases that the flags of `bench` ask for, and which flags do not go together."""

import argparse

from jax_moe.textfile import parse_object
from jax_moe.tools.bench import peer, training_peer
from jax_moe.tools.bench.cases import CASES, READY, SPECIAL_CASES, Case
from jax_moe.tools.bench.training_cases import DEFAULT_TRAINING_CASE, TRAINING_CASES, TrainingCase


def check(args: argparse.Namespace, several_ranks: bool) -> None:
    sizes = [*(args.tokens or ()), args.requests, args.concurrency, args.input_tokens, args.output_tokens]
    if any(size is not None and size < 1 for size in sizes):
        raise ValueError("counts of tokens and of requests must be at least 1")

    for_one_rank = args.http or args.peer or args.profile or "own-loop" in args.cases or READY in args.cases
    if several_ranks and (for_one_rank or args.suite not in (None, "engine", "exchange")):
        raise ValueError("that benchmark runs on one rank")

    runs_peer = bool(args.peer) or args.suite == "peer"
    if args.peer_arguments:
        if not runs_peer:
            raise ValueError("--peer-arguments needs --peer vllm or --peer transformers")
        parse_object(args.peer_arguments, "--peer-arguments")

    if trains(args):
        _check_training(args, runs_peer)
    else:
        _check_engine(args, runs_peer)


def trains(args: argparse.Namespace) -> bool:
    return args.suite == "lora" or any(name in TRAINING_CASES for name in args.cases)


def _check_training(args: argparse.Namespace, runs_peer: bool) -> None:
    if args.suite not in ("lora", "peer"):
        raise ValueError("a training case belongs to the lora suite, which has --profile too")
    if others := [name for name in args.cases if name not in TRAINING_CASES]:
        raise ValueError(f"{others[0]} is not a training case: those are {', '.join(TRAINING_CASES)}")

    if args.tokens and DEFAULT_TRAINING_CASE not in args.cases:
        raise ValueError(f"--tokens sets the length only of the {DEFAULT_TRAINING_CASE} case")
    if args.tokens and min(args.tokens) < 2:
        raise ValueError("a training step needs at least 2 tokens")

    if args.peer == "vllm":
        raise ValueError("the peer of the lora suite is transformers")
    if runs_peer:
        training_peer.check_installed()


def _check_engine(args: argparse.Namespace, runs_peer: bool) -> None:
    if (args.peer or args.profile or READY in args.cases) and args.suite not in (None, "engine"):
        raise ValueError("--peer, --profile and the ready case belong to the engine suite, and the first two to lora")
    if args.peer == "transformers":
        raise ValueError("the peer of the engine is vllm: transformers is that of the lora suite")

    special = [name for name in args.cases if name in SPECIAL_CASES]
    if special and (runs_peer or args.profile or args.suite == "profile"):
        raise ValueError(f"the {special[0]} case has no peer and no profile: run it by itself")

    if args.speculative_config:
        if runs_peer:
            raise ValueError("the peer does not get --speculative-config: choose a speculative case")
        if own := [name for name, case in engine_cases(args).items() if case.speculation]:
            raise ValueError(f"the {own[0]} case has its own speculation, so it takes no --speculative-config")

    if runs_peer:
        peer.check_cases(list(engine_cases(args).values()))
        if args.dtype == "float32":
            raise ValueError("the peer runs in bfloat16, so --dtype float32 cannot be compared with it")
        peer.check_installed()


def engine_cases(args: argparse.Namespace) -> dict[str, Case]:
    cases = {name: CASES[name] for name in args.cases if name != READY}
    if args.requests and "full-load" in cases:
        cases["full-load"] = cases["full-load"]._replace(requests=args.requests)
    return cases


def training_cases(args: argparse.Namespace) -> list[TrainingCase]:
    cases = []
    for name in dict.fromkeys(args.cases):
        case = TRAINING_CASES[name]
        if name == DEFAULT_TRAINING_CASE and args.tokens:
            cases += [case._replace(lengths=(tokens,)) for tokens in args.tokens]
        else:
            cases.append(case)
    return cases
