"""Batch generation. Names, defaults and results follow vLLM's `LLM`."""

import functools
import os
import threading
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing
from typing import Any

import jax
import tokenizers
from jax.sharding import Mesh
from jax.typing import DTypeLike
from tqdm.auto import tqdm

from jax_moe.checkpoint.loading import load
from jax_moe.checkpoint.reader import Checkpoint
from jax_moe.distributed import memory
from jax_moe.engine.engine import Engine
from jax_moe.engine.messages import ServedAdapter
from jax_moe.engine.options import USER_OPTIONS, EngineOptions
from jax_moe.frontend import offline
from jax_moe.lora_request import LoRARequest
from jax_moe.model import Model
from jax_moe.model.snapshot import Snapshot
from jax_moe.outputs import RequestOutput
from jax_moe.sampling_params import SamplingParams
from jax_moe.text.encoder import Prompt, PromptEncoder, read_chat_template
from jax_moe.text.prompts import FORMS
from jax_moe.textfile import JsonValue
from jax_moe.validation import check_integer, is_integer
from jax_moe.vllm_arguments import log_without_effect, translate, without_effect

PromptLike = str | Mapping[str, JsonValue] | Sequence[int]
Messages = Sequence[Mapping[str, JsonValue]]
Params = SamplingParams | Sequence[SamplingParams] | None
Adapters = LoRARequest | Sequence[LoRARequest | None] | None
Encode = Callable[[JsonValue, SamplingParams], Prompt]

_SLEEP_TAGS = ("weights", "kv_cache")


class LLM:
    """A model with a KV cache and a scheduler.

    Args:
        model: A folder, a hub id, a URL, or a model from `jax_moe.load`, whose weights are shared. Each call
            samples from the weights that the model has then.
        dtype: As for `jax_moe.load`.
        backend: As for `jax_moe.load`.
        mesh: As for `jax_moe.load`. Each process then has its own requests, and all of a group make every call.
        exchange: As for `jax_moe.load`.
        revision: As for `jax_moe.load`.
        batch_invariant: As for `jax_moe.load`. A loaded model keeps its own.
        seed: Seeds the requests that have no seed of their own. With None, every run differs.
        chat_template: A Jinja template or its file, for `chat` to use in place of the model's own chat format.
        parse_special_tokens: Read the control tokens that a text prompt spells. Only for text that you trust.
        options: The engine's, such as `max_model_len` and `enable_lora`: see `EngineOptions`. Other arguments of vLLM's
            are accepted if they cannot change an answer, as `swap_space` cannot, and else obeyed or refused.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | Model,
        *,
        dtype: DTypeLike | None = None,
        backend: str = "auto",
        mesh: Mesh | None = None,
        exchange: str = "auto",
        seed: int | None = 0,
        chat_template: str | os.PathLike[str] | None = None,
        parse_special_tokens: bool = False,
        revision: str | None = None,
        batch_invariant: bool | None = False,
        **options: Any,
    ) -> None:
        checkpoint = None if isinstance(model, Model) else functools.partial(Checkpoint, model, revision)
        engine_options = EngineOptions.among(translate(options, USER_OPTIONS, checkpoint))
        log_without_effect(without_effect(options))
        template = read_chat_template(chat_template)

        if not isinstance(model, Model):
            memory.share_device_with_engine(engine_options.gpu_memory_utilization)
            invariant = engine_options.invariance_for(batch_invariant)
            model = load(model, dtype, backend, mesh, exchange=exchange, revision=revision, batch_invariant=invariant)
        elif batch_invariant and not model.batch_invariant:
            raise ValueError("this model was loaded without batch_invariant: pass that to jax_moe.load")
        elif dtype is not None or revision or {backend, exchange} != {"auto"} or mesh not in (None, model.mesh):
            raise ValueError(
                "a loaded model has its dtype, backend, mesh, exchange and revision already: pass them to jax_moe.load"
            )

        self._engine = Engine(model, engine_options, seed)
        self._encoder = PromptEncoder(model.tokenizer, self._engine.limits.context, template, parse_special_tokens)
        self._lock = threading.Lock()
        self._snapshot = Snapshot(model)

    def generate(
        self,
        prompts: PromptLike | Sequence[PromptLike],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
    ) -> list[RequestOutput]:
        """Complete one prompt or a list of them, and return the results in the same order.

        A prompt is text, token ids, `{"prompt": text}` or `{"prompt_token_ids": ids}`. A dict may also have a
        `cache_salt`. A completion that fails has the `finish_reason` "error", and the others are not disturbed.
        """

        def encode(prompt: PromptLike, params: SamplingParams) -> Prompt:
            return self._encoder.encode(_fields_of(prompt), params.structured_outputs)

        return self._run(_list_of_prompts(prompts), encode, sampling_params, lora_request, use_tqdm)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        tools: Sequence[Mapping[str, JsonValue]] | None = None,
        chat_template_kwargs: Mapping[str, JsonValue] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        tool_choice: str | Mapping[str, JsonValue] | None = None,
    ) -> list[RequestOutput]:
        """Reply to one conversation or a list of them. Prompts and replies are those of the server.

        Args:
            chat_template_kwargs: Variables of the chat template, such as `reasoning_effort`.
            add_generation_prompt: End the prompt with the start of a new reply. By default, unless one is continued.
            continue_final_message: Go on with the last message.
            tool_choice: As in OpenAI's API: "auto", "none", "required", or the function that must be called.
        """
        variables = {
            "tools": tools,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            **(chat_template_kwargs or {}),
        }

        def encode(conversation: Messages, params: SamplingParams) -> Prompt:
            fields = {"messages": conversation, "tool_choice": tool_choice}
            return self._encoder.encode(fields, params.structured_outputs, **variables)

        return self._run(_list_of_conversations(messages), encode, sampling_params, lora_request, use_tqdm)

    def get_tokenizer(self) -> tokenizers.Tokenizer:
        """Return the checkpoint's tokenizer, which encodes the spelling of a control token as `generate` does."""
        tokenizer = self._engine.tokenizer
        return tokenizer.library_that_parses_control_tokens if self._encoder.parse_special_tokens else tokenizer.library

    def update_weights(self, model: Model) -> None:
        """Generate with `model`'s weights and adapters from now on. Nothing compiles."""
        with self._lock:
            self._take_weights(model)

    def sleep(self, level: int = 1) -> None:
        """Free the KV cache, to leave room for training. The weights stay, at either of vLLM's levels."""
        check_integer("level", level, 1, 2)
        if level == 2:
            warnings.warn("sleep(level=2) frees only the KV cache: to free the weights, delete the LLM", stacklevel=2)
        with self._lock:
            self._engine.sleep()

    def wake_up(self, tags: Collection[str] | None = None) -> None:
        """Allocate the KV cache again, unless `tags` names only "weights", which have stayed."""
        tags = tags or _SLEEP_TAGS
        if not set(tags) <= set(_SLEEP_TAGS):
            raise ValueError(f"tags must be a list of {' and '.join(_SLEEP_TAGS)}, not {tags!r:.80}")
        if "kv_cache" in tags:
            with self._lock:
                self._engine.wake_up()

    def _take_weights(self, model: Model) -> None:
        if any(weight.is_deleted() for weight in jax.tree.leaves(model) if isinstance(weight, jax.Array)):
            raise ValueError("the model's weights were donated or deleted: pass the new model to update_weights")
        self._engine.update_weights(model)
        self._snapshot = Snapshot(model)

    def _run(
        self, inputs: Sequence[JsonValue], encode: Encode, params: Params, adapters: Adapters, use_tqdm: bool
    ) -> list[RequestOutput]:
        with self._lock:
            with self._engine.group.synchronized():  # Bad input on one rank is an error on all that wait for it.
                if not self._snapshot.is_current:
                    self._take_weights(self._snapshot.model)
                tasks = _checked_tasks(self._engine, inputs, encode, params, adapters)

            with closing(offline.generate(self._engine, tasks, progress=use_tqdm)) as finished:
                bar = tqdm(finished, "Generating", len(tasks), unit="prompt", disable=None if use_tqdm else True)
                results = dict(iter(bar))
        return [results[index] for index in range(len(tasks))]


def _checked_tasks(
    engine: Engine, inputs: Sequence[JsonValue], encode: Encode, params: Params, requests: Adapters
) -> list[offline.Task]:
    adapters = _read_adapters(engine, requests, len(inputs))
    if params is None or isinstance(params, SamplingParams):
        params = [params or SamplingParams()] * len(inputs)
    if len(params) != len(inputs):
        raise ValueError(f"there are {len(inputs)} prompts but {len(params)} sampling_params")

    tasks = []
    for index, given in enumerate(inputs):
        name = f"prompt {index}"
        try:
            prompt = encode(given, params[index])
            task = offline.Task(name, prompt, prompt.constrained(params[index]), adapters[index])
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None

        offline.check(engine, task)
        tasks.append(task)
    return tasks


def _read_adapters(engine: Engine, requests: Adapters, count: int) -> list[ServedAdapter | None]:
    """Return the adapter of each of `count` prompts. Each folder is read once."""
    given: Sequence[object] = requests if isinstance(requests, list | tuple) else [requests] * count
    if len(given) != count:
        raise ValueError(f"there are {count} prompts but {len(given)} lora_requests")
    if not all(isinstance(request, LoRARequest | None) for request in given):
        raise ValueError("lora_request must be a LoRARequest, or a list with one or None for each prompt")

    paths = [request.lora_path if isinstance(request, LoRARequest) else None for request in given]
    adapters = {path: engine.read_adapter(path) for path in set(paths) if path is not None}
    return [None if path is None else adapters[path] for path in paths]


def _list_of_prompts(prompts: PromptLike | Sequence[PromptLike]) -> Sequence[PromptLike]:
    given = _without_arrays(prompts)
    is_one_prompt = isinstance(given, str | Mapping) or (given and is_integer(given[0]))
    return [given] if is_one_prompt else given


def _list_of_conversations(messages: JsonValue) -> Sequence[Messages]:
    are_several = isinstance(messages, list | tuple) and all(isinstance(each, list | tuple) for each in messages)
    return messages if are_several else [messages]


def _fields_of(prompt: PromptLike) -> Mapping[str, JsonValue]:
    if isinstance(prompt, str):
        return {"prompt": prompt}
    if not isinstance(prompt, Mapping):
        return {"prompt_token_ids": _without_arrays(prompt)}

    for name in prompt:
        if name not in (*FORMS, "cache_salt"):
            raise ValueError(f"unknown field {name!r}")
    return {name: _without_arrays(value) for name, value in prompt.items()}


def _without_arrays(value: object) -> JsonValue:
    return value.tolist() if hasattr(value, "tolist") else value
