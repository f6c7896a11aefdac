"""A conversation as the chat formats see it, whichever API it came through, and what a chat format does with it."""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, get_args

from jax_moe.outputs import ToolCall
from jax_moe.sampling_params import SamplingParams, StructuredOutputsParams
from jax_moe.text.reply import ReplyParser
from jax_moe.textfile import JsonObject

Role = Literal["system", "developer", "user", "assistant", "tool"]
ROLES: tuple[Role, ...] = get_args(Role)

ToolMode = Literal["auto", "none", "required"]
Phase = Literal["commentary", "final_answer"]

Effort = Literal["low", "medium", "high"]
EFFORTS: tuple[Effort, ...] = get_args(Effort)

_SCHEMA_FIELDS = ("input_schema", "inputSchema")  # Anthropic's and MCP's.


@dataclass(frozen=True)
class Message:
    role: Role
    content: str = ""
    name: str | None = None
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None  # Of the call that a tool's message answers.
    phase: Phase | None = None  # Of the assistant's content. Without one, it is a preamble only if calls go with it.
    as_given: Mapping[str, object] | None = None  # For a chat template, which may read fields of its own.

    @property
    def is_answer(self) -> bool:
        """Whether the message ends the assistant's turn."""
        return self.role == "assistant" and not self.tool_calls and self.phase != "commentary"

    @property
    def is_empty(self) -> bool:
        """Whether the message neither says nor calls anything. It may have reasoning."""
        return not (self.content or self.tool_calls)

    def fields(self) -> JsonObject:
        """Return the message in the form of OpenAI's chat API, without its empty fields."""
        given = dataclasses.asdict(dataclasses.replace(self, as_given=None))
        return {name: value for name, value in given.items() if value or name == "content"}


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None = None
    parameters: JsonObject | None = None  # A JSON schema.
    strict: bool = False  # Whether a call's arguments must follow the schema.
    as_given: JsonObject | None = None  # For a chat template, which may want tools in a form of its own.

    def check_parameters(self) -> None:
        """Refuse a tool whose parameters were given in a form that only a chat template could read."""
        given = self.as_given or {}
        function = given.get("function") or given
        if self.parameters is None and any(function.get(name) for name in _SCHEMA_FIELDS):
            raise ValueError(f"the tool {self.name!r:.80} needs its JSON schema as an object, under parameters")


@dataclass(frozen=True)
class ToolChoice:
    mode: ToolMode = "auto"
    names: tuple[str, ...] | None = None  # Of the only tools that may be called.


@dataclass(frozen=True)
class AnswerFormat:
    """The form that the answer must have, and what the model is told of it."""

    structured: StructuredOutputsParams
    name: str = "response"
    description: str | None = None


@dataclass(frozen=True)
class ChatRequest:
    """Everything that decides the prompt of a reply, and its grammar."""

    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = ToolChoice()
    answer_format: AnswerFormat | None = None
    effort: str | None = None  # Of reasoning.
    add_generation_prompt: bool | None = None  # End with the start of a new reply. None: unless one is continued.
    continue_final_message: bool = False
    template_variables: Mapping[str, object] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.continue_final_message and self.add_generation_prompt:
            raise ValueError("continue_final_message and add_generation_prompt cannot both be true")

        if unknown := set(self.tool_choice.names or ()) - {tool.name for tool in self.tools}:
            raise ValueError(f"tool_choice names {min(unknown)!r:.80}, which is not among the tools")
        if self.tool_choice.mode == "required" and not self.callable_tools:
            raise ValueError("tool_choice requires a call, but there are no tools")
        if self.tool_choice.mode == "required" and self.continue_final_message:
            raise ValueError("tool_choice requires a call, but continue_final_message goes on with an answer")

    @property
    def begins_reply(self) -> bool:
        return not self.continue_final_message and self.add_generation_prompt is not False

    @property
    def offered_tools(self) -> Sequence[Tool]:
        """The tools that the model is told of."""
        return () if self.tool_choice.mode == "none" else self.tools

    @property
    def callable_tools(self) -> Sequence[Tool]:
        if self.tool_choice.names is None:
            return self.offered_tools
        names = set(self.tool_choice.names)
        return [tool for tool in self.offered_tools if tool.name in names]


class ChatFormat(abc.ABC):
    """How a model chats: it renders a conversation as a prompt, and parses the reply."""

    reasons_and_calls_tools: bool  # Whether the parser tells reasoning and tool calls from content.

    @abc.abstractmethod
    def load(self) -> None:
        """Do now what would make the first `render` slow."""

    @abc.abstractmethod
    def render(self, request: ChatRequest) -> list[int]:
        """Return the prompt for the next reply. Users' text never becomes a control token."""

    @abc.abstractmethod
    def grammar(self, request: ChatRequest) -> StructuredOutputsParams | None:
        """Return what the whole reply must match, if anything."""

    @abc.abstractmethod
    def parser(self, request: ChatRequest, params: SamplingParams) -> ReplyParser:
        """Return a parser for one reply."""

    def bad_words(self, request: ChatRequest) -> Sequence[Sequence[int]]:
        """Return the runs of tokens that a reply without a grammar must not hold."""
        return ()
