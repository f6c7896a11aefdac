"""GRPO: teach a model to answer a sum with the number alone. It writes a PEFT adapter to OUTPUT."""

import argparse
import difflib
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jax_moe
from jax_moe.outputs import CompletionOutput, RequestOutput

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("output", type=Path)
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--prompts", type=int, default=2, help="in a step")
parser.add_argument("--group", type=int, default=4, help="replies to each prompt")
parser.add_argument("--max-tokens", type=int, default=256, help="in a reply, with its reasoning")
parser.add_argument("--learning-rate", type=float, default=1e-4)
args = parser.parse_args()
if args.output.exists():
    parser.error(f"{args.output} exists already")

CLIP, HELD_OUT = 0.2, 8


class Rollouts(NamedTuple):
    tokens: np.ndarray  # [replies, time]: each prompt and its reply.
    lengths: np.ndarray  # [replies]
    is_sampled: np.ndarray  # [replies, time - 1]
    logprobs: np.ndarray  # [replies, time - 1]: the sampler's.


def reward_of(choice: CompletionOutput, a: int, b: int) -> float:
    """1 for the right number and nothing else, and less the more that the answer differs from it."""
    return difflib.SequenceMatcher(None, (choice.content or "").strip(), str(a + b)).ratio()


def sample(sums: np.ndarray) -> tuple[list[RequestOutput], np.ndarray]:
    """A group of replies to each sum, and their rewards [sums, group]."""
    system = {"role": "system", "content": "Be brief."}
    chats = [[system, {"role": "user", "content": f"What is {a} + {b}?"}] for a, b in sums]
    # These logprobs are the model's own, which the trainer can repeat even if a grammar has masked some tokens.
    params = jax_moe.SamplingParams(n=args.group, max_tokens=args.max_tokens, logprobs=0)
    results = llm.chat(chats, params, chat_template_kwargs={"reasoning_effort": "low"}, use_tqdm=False)
    if errors := [each.error for result in results for each in result.outputs if each.error]:
        raise SystemExit(f"a reply failed: {errors[0]}")

    rewards = [[reward_of(each, *pair) for each in result.outputs] for result, pair in zip(results, sums, strict=True)]
    return results, np.array(rewards)


def rollouts_of(results: list[RequestOutput]) -> Rollouts:
    replies = [(result.prompt_token_ids, choice) for result in results for choice in result.outputs]
    lengths = np.array([len(prompt) + len(choice.token_ids) for prompt, choice in replies])
    time = 1 << int(lengths.max() - 1).bit_length()  # Powers of two keep the compiled shapes few.

    tokens = np.zeros((len(replies), time), np.int32)
    is_sampled = np.zeros((len(replies), time - 1), bool)
    logprobs = np.zeros((len(replies), time - 1), np.float32)
    for row, (prompt, choice) in enumerate(replies):
        tokens[row, : lengths[row]] = prompt + choice.token_ids
        sampled = np.s_[row, len(prompt) - 1 : lengths[row] - 1]
        is_sampled[sampled] = True
        logprobs[sampled] = [top[token].logprob for token, top in zip(choice.token_ids, choice.logprobs, strict=True)]
    return Rollouts(tokens, lengths, is_sampled, logprobs)


# On a GPU the trainer then repeats the sampler's every bit. A CPU computes in float32, which comes close.
model = jax_moe.load(args.model, batch_invariant=None)
jax_moe.add_lora(model, rank=16, alpha=32, rngs=nnx.Rngs(0))
llm = jax_moe.LLM(model, max_model_len=args.max_tokens + 256, max_num_seqs=args.prompts * args.group)
graph, adapters, frozen = nnx.split(model, nnx.LoRAParam, ...)
optimiser = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(args.learning_rate))
state = optimiser.init(adapters)


def loss_of(adapters: nnx.State, frozen: nnx.State, batch: Rollouts, rewards: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The clipped objective, and the mean gap between the trainer's logprobs and the sampler's."""
    advantages = (rewards - rewards.mean(axis=1, keepdims=True)) / (rewards.std(axis=1, keepdims=True) + 1e-4)
    advantages = advantages.reshape(-1, 1)

    policy = nnx.merge(graph, adapters, frozen)
    logprobs = policy.logprobs(batch.tokens, batch.lengths)
    gaps = logprobs - batch.logprobs
    ratios = jnp.exp(gaps)
    gains = jnp.minimum(ratios * advantages, ratios.clip(1 - CLIP, 1 + CLIP) * advantages)
    return -gains.mean(where=batch.is_sampled), jnp.abs(gaps).mean(where=batch.is_sampled)


@jax.jit
def train(
    adapters: nnx.State, state: optax.OptState, frozen: nnx.State, batch: Rollouts, rewards: jax.Array
) -> tuple[jax.Array, nnx.State, optax.OptState]:
    gradients, gap = jax.grad(loss_of, has_aux=True)(adapters, frozen, batch, rewards)
    updates, state = optimiser.update(gradients, state)
    return gap, optax.apply_updates(adapters, updates), state


random = np.random.default_rng(0)
all_sums = random.permutation([(a, b) for a in range(10, 100) for b in range(10, 100)])
held_out, training = all_sums[:HELD_OUT], all_sums[HELD_OUT:]
print("held-out reward before:", sample(held_out)[1].mean(), flush=True)

for step in range(1, args.steps + 1):
    results, rewards = sample(random.choice(training, args.prompts, replace=False))
    llm.sleep()  # Training gets the cache's memory.
    gap, adapters, state = train(adapters, state, frozen, rollouts_of(results), rewards)
    print(f"step {step}: reward {rewards.mean():.3f}, gap in logprobs {gap:.2g}", flush=True)

    nnx.update(model, adapters)  # The LLM follows its model.
    llm.wake_up()

print("held-out reward after:", sample(held_out)[1].mean())
jax_moe.save_adapter(model, args.output)
