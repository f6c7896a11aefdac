"""Fine-tune on a JSONL file of chats, and write a PEFT adapter to OUTPUT/adapter-STEPS. Run it again to resume."""

import argparse
import json
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx

import jax_moe

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("chats", type=Path, help='one {"messages": [...], "tools": [...]} a line; tools are optional')
parser.add_argument("output", type=Path)
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--length", type=int, default=256, help="tokens in a packed row")
parser.add_argument("--rows", type=int, default=1, help="rows in a step")
parser.add_argument("--learning-rate", type=float, default=1e-3)
parser.add_argument("--save-every", type=int, default=5, help="steps between checkpoints")
args = parser.parse_args()


class Rows(NamedTuple):
    """[rows, length] each."""

    tokens: np.ndarray
    segment_ids: np.ndarray
    mask: np.ndarray


def read_examples(encoder: jax_moe.ChatEncoder) -> list[tuple[np.ndarray, np.ndarray]]:
    examples = []
    with args.chats.open(encoding="utf-8-sig") as lines:
        for number, line in enumerate(lines, 1):
            if line.isspace():
                continue
            try:
                chat = json.loads(line)
                ids, mask = encoder.encode(chat["messages"], tools=chat.get("tools"))
            except (ValueError, KeyError, TypeError) as error:
                parser.error(f"line {number} of {args.chats} is no chat to train on: {error!r}")
            if len(ids) > args.length:
                parser.error(f"line {number} of {args.chats} has {len(ids)} tokens: raise --length")
            examples.append((ids, mask))
    return examples


def pack(examples: list[tuple[np.ndarray, np.ndarray]]) -> list[Rows]:
    """Batches, with as many whole examples in each row as fit."""
    batches = []
    row, end = args.rows - 1, args.length  # As if a batch were full.
    for number, (ids, mask) in enumerate(examples, 1):
        if end + len(ids) > args.length:
            row, end = (row + 1) % args.rows, 0
            if row == 0:
                batches.append(Rows(*np.zeros((3, args.rows, args.length), np.int32)))

        place = np.s_[row, end : end + len(ids)]
        batches[-1].tokens[place] = ids
        batches[-1].segment_ids[place] = number
        batches[-1].mask[place] = mask
        end += len(ids)
    return batches


model = jax_moe.load(args.model)
examples = read_examples(jax_moe.ChatEncoder(model))
if len(examples) < 10:
    parser.error("a tenth of the chats are held out, so there must be at least 10")
examples = [examples[index] for index in np.random.default_rng(0).permutation(len(examples))]
held_out = pack(examples[: len(examples) // 10])
training = pack(examples[len(examples) // 10 :])

jax_moe.add_lora(model, rank=16, alpha=32, rngs=nnx.Rngs(0))
graph, adapters, frozen = nnx.split(model, nnx.LoRAParam, ...)
optimiser = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(args.learning_rate))
state = optimiser.init(adapters)


@jax.jit
def loss_of(adapters: nnx.State, frozen: nnx.State, batch: Rows) -> jax.Array:
    """The mean over the assistant's tokens."""
    lengths = (batch.segment_ids > 0).sum(axis=1)
    logprobs = nnx.merge(graph, adapters, frozen).logprobs(batch.tokens, lengths, segment_ids=batch.segment_ids)
    return -(logprobs * batch.mask[:, 1:]).sum() / batch.mask.sum()


@jax.jit
def train(
    adapters: nnx.State, state: optax.OptState, frozen: nnx.State, batch: Rows
) -> tuple[jax.Array, nnx.State, optax.OptState]:
    loss, gradients = jax.value_and_grad(loss_of)(adapters, frozen, batch)
    updates, state = optimiser.update(gradients, state)
    return loss, optax.apply_updates(adapters, updates), state


def held_out_loss(adapters: nnx.State) -> float:
    losses = [loss_of(adapters, frozen, batch) for batch in held_out]
    return np.average(losses, weights=[batch.mask.sum() for batch in held_out])


options = ocp.CheckpointManagerOptions(max_to_keep=2)
with ocp.CheckpointManager(args.output.resolve() / "state", options=options) as store:
    done = store.latest_step() or 0
    if done:
        adapters, state = store.restore(done, args=ocp.args.StandardRestore((adapters, state)))
        print("resumed after step:", done)
    print("held-out loss before:", held_out_loss(adapters), flush=True)

    for step in range(done + 1, args.steps + 1):
        # The batch depends on the step alone, so a resumed run sees what an unbroken one does.
        epoch, index = divmod(step - 1, len(training))
        batch = training[np.random.default_rng(epoch).permutation(len(training))[index]]
        loss, adapters, state = train(adapters, state, frozen, batch)
        print(f"step {step}: {loss:.4f}", flush=True)
        if step % args.save_every == 0 or step == args.steps:
            store.save(step, args=ocp.args.StandardSave((adapters, state)))

print("held-out loss after:", held_out_loss(adapters))
nnx.update(model, adapters)
jax_moe.save_adapter(model, args.output / f"adapter-{max(done, args.steps)}")
