"""Complete one prompt, or a file of them."""

import argparse
import logging
import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from jax_moe.cli import flags, launcher, process
from jax_moe.cli.generate import inputs
from jax_moe.cli.generate.inputs import Input
from jax_moe.cli.generate.output_file import ResultFile
from jax_moe.cli.generate.printer import JsonPrinter, Printer, TextPrinter
from jax_moe.cli.generate.result import Result
from jax_moe.sampling_params import SamplingParams
from jax_moe.text import prompts
from jax_moe.text.encoder import Prompt, PromptEncoder, read_chat_template
from jax_moe.text.tokenizer import Tokenizer
from jax_moe.textfile import JsonObject
from jax_moe.tools.lossy import lossy_settings

if TYPE_CHECKING:
    from jax.sharding import Mesh

    from jax_moe.checkpoint.reader import Checkpoint

logger = logging.getLogger(__name__)

_FLAGS_OF_A_RESULT = ("max_tokens", "temperature", "top_k", "top_p", "seed", "parse_special_tokens")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="?", metavar="PROMPT", help="one chat message")
    parser.add_argument("--model", required=True, help="a folder, a hub id or a URL")
    parser.add_argument("--input", type=Path, metavar="F.jsonl", help="lines of prompt, prompt_token_ids or messages")
    parser.add_argument("--output", type=Path, metavar="F.jsonl", help="save each result as it finishes")
    parser.add_argument("--resume", action="store_true", help="skip the inputs that --output already answers")
    parser.add_argument("--json", action="store_true", help="print one JSON object for each input, in input order")
    parser.add_argument("--max-tokens", type=int, default=1024, metavar="N", help="default: %(default)s")
    parser.add_argument("--temperature", type=float, default=1.0, metavar="T", help="0 is greedy; default: 1")
    parser.add_argument("--top-k", type=int, default=0, metavar="K", help="default: off")
    parser.add_argument("--top-p", type=float, default=1.0, metavar="P", help="default: off")
    parser.add_argument("--seed", type=int, help="input i, counted from 0, samples with this seed + i, or its own")
    parser.add_argument("--verbose", action="store_true", help="also log the experts' backend and the cache's size")
    flags.add_model_flags(parser)
    flags.add_prompt_flags(parser)
    flags.add_engine_flags(parser)
    launcher.add_flags(parser)


def _read_inputs(args: argparse.Namespace) -> list[Input]:
    if (args.prompt is None) == (args.input is None):
        raise ValueError("give either a PROMPT or --input")
    if args.resume and not args.output:
        raise ValueError("--resume needs --output")

    params = SamplingParams(
        max_tokens=args.max_tokens, temperature=args.temperature, top_k=args.top_k, top_p=args.top_p
    )
    if args.input:
        items = inputs.read(args.input, params)
    elif args.prompt.strip():
        items = [inputs.checked("PROMPT", {"messages": [{"role": "user", "content": args.prompt}]}, params)]
    else:
        raise ValueError("PROMPT: the prompt is empty")

    if args.seed is not None:
        for index, item in enumerate(items):
            fields = {"seed": args.seed + index} | item.fields  # An input's own seed wins.
            items[index] = inputs.checked(item.name, fields, params)
    return items


def _encode(item: Input, encoder: PromptEncoder, checkpoint: "Checkpoint") -> Prompt:
    try:
        prompt = encoder.encode(item.fields)
        prompts.check_token_ids(prompt.token_ids, checkpoint.config)
    except ValueError as error:
        raise ValueError(f"{item.name}: {error}") from None
    return prompt


def _generate(
    args: argparse.Namespace,
    mesh: "Mesh | None",
    checkpoint: "Checkpoint",
    todo: dict[int, Input],
    printer: Printer,
) -> Iterator[tuple[int, Result]]:
    """Yield each result under its input's index. On a mesh, rank 0 has all the inputs, and the others have none."""
    from jax_moe.checkpoint import loading
    from jax_moe.distributed import memory
    from jax_moe.distributed.ranks import ranks_of
    from jax_moe.engine.engine import Engine
    from jax_moe.frontend import multi_rank, offline

    template = read_chat_template(args.chat_template)
    encoder = PromptEncoder(checkpoint.tokenizer, checkpoint.config.context_length, template, args.parse_special_tokens)
    tasks = []
    for item in todo.values():
        prompt = _encode(item, encoder, checkpoint)
        tasks.append(offline.Task(item.name, prompt, prompt.constrained(item.params)))

    options, indices, ranks = flags.engine_options(args), list(todo), ranks_of(mesh)
    if ranks.all_max(len(tasks)) == (0,):
        return
    memory.share_device_with_engine(options.gpu_memory_utilization)
    invariant = options.invariance_for(args.batch_invariant)
    model = loading.build(checkpoint, args.dtype, args.backend, mesh, args.exchange, batch_invariant=invariant)
    own_engine = Engine(model, options, seed=None)
    if ranks.rank > 0:
        multi_rank.run_worker(own_engine)
        return

    with multi_rank.controlling(own_engine) as engine:
        for each in tasks:
            offline.check(engine, each)
        finished = offline.generate(
            engine, tasks, progress=True, on_tokens=lambda task, _, parts: printer.progress(indices[task], parts)
        )
        for task, output in finished:
            index = indices[task]
            yield index, Result.of(todo[index], output.outputs[0])

    if options.speculative_config:
        status = engine.status
        summary = "Accepted %d of %d draft tokens, for an acceptance length of %.2f"
        logger.info(summary, status.accepted_tokens, status.draft_tokens, status.acceptance_length)


def run(args: argparse.Namespace) -> None:
    local_ranks = launcher.local_ranks(args)
    if local_ranks > 1:
        # Bad input is refused before any rank starts. But a pipe can be read only once, by rank 0.
        if args.input is None or args.input.is_file():
            _read_inputs(args)
        launcher.launch(args.argv, local_ranks)
        return

    with launcher.joined(args) as mesh:
        leads = launcher.leads(mesh)
        items = _read_inputs(args) if leads else []

        from jax_moe.checkpoint.reader import Checkpoint

        process.keep_compiled_code()
        checkpoint = Checkpoint(args.model)
        if args.output is None or not leads:
            failures = _answer(args, mesh, checkpoint, items, file=None)
        else:
            file = ResultFile(
                args.output, items, args.resume, lambda: _settings(args, checkpoint), checkpoint.tokenizer
            )
            with closing(file):
                failures = _answer(args, mesh, checkpoint, items, file)
                file.sort()

    if failures:
        first = min(failures)
        summary = f"{len(failures)} of {len(items)} inputs failed"
        remedy = "; --resume tries them again" if args.output else ""
        raise RuntimeError(f"{summary}, the first at {items[first].name}: {failures[first]}{remedy}")


def _settings(args: argparse.Namespace, checkpoint: "Checkpoint") -> JsonObject:
    """Return what `--resume` compares. Only lossy flags of the engine count, so a run can go on with less memory."""
    template = read_chat_template(args.chat_template)
    digests = {"model": checkpoint.fingerprint(), "chat_template": template and inputs.digest_of(template)}
    return (
        digests
        | {name: getattr(args, name) for name in _FLAGS_OF_A_RESULT}
        | lossy_settings(flags.engine_options(args))
    )


def _answer(
    args: argparse.Namespace,
    mesh: "Mesh | None",
    checkpoint: "Checkpoint",
    items: list[Input],
    file: ResultFile | None,
) -> dict[int, str]:
    """Print and save each input's result. Return the cause of each failure, under its input's index."""
    from tqdm.auto import tqdm

    printer = _choose_printer(args, len(items), checkpoint.tokenizer)

    saved = file.saved if file else {}
    if saved:
        logger.info("%s already has %d of the %d results", args.output, len(saved), len(items))
    for index, result in saved.items():
        printer.result(index, result)

    todo = {index: item for index, item in enumerate(items) if index not in saved}
    results = _generate(args, mesh, checkpoint, todo, printer)
    show_progress = file is not None and not args.json  # Otherwise the results themselves show it.
    failures = {}
    for index, result in tqdm(results, "Generating", len(todo), delay=1, disable=None if show_progress else True):
        if file:
            file.append(index, result)
        printer.result(index, result)
        if result.error:
            failures[index] = result.error
    return failures


def _choose_printer(args: argparse.Namespace, input_count: int, tokenizer: Tokenizer) -> Printer:
    if args.json:
        return JsonPrinter()
    if args.output:
        return Printer()
    is_read_live = args.prompt is not None and sys.stdout.isatty()
    return TextPrinter(with_headings=input_count > 1, with_reasoning=is_read_live, has_tokenizer=tokenizer.available)
