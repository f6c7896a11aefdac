"""Reads the protobuf of `forward` and `forward_backward` into checked arrays, and writes their results."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from google.protobuf.message import DecodeError
from tinker.proto import tinker_public_pb2 as proto

from jax_moe.config import ModelConfig
from jax_moe.tinker.losses import LOSSES, Settings, checked_settings

MAX_TARGETS = 1024  # The most ids to score at one position.
_DTYPES = {proto.DTYPE_FLOAT32: np.float32, proto.DTYPE_INT64: np.int64, proto.DTYPE_INT32: np.int32}


class Example(NamedTuple):
    tokens: np.ndarray  # [positions]
    targets: np.ndarray  # [positions] or [positions, k]: the ids to score after each token.
    inputs: Mapping[str, np.ndarray]  # The loss's other inputs, each with the shape of `targets`.


class Batch(NamedTuple):
    examples: Sequence[Example]
    loss: str
    settings: Settings


def parse_request(body: bytes) -> proto.ForwardBackwardRequest:
    try:
        return proto.ForwardBackwardRequest.FromString(body)
    except DecodeError:
        raise ValueError("the body is not the protobuf that this server's version of the SDK sends") from None


def read_batch(request: proto.ForwardBackwardRequest, config: ModelConfig) -> Batch:
    if request.head_losses:
        raise ValueError("head_losses are not supported, since the model has no head but that of its vocabulary")
    given = {
        name: value.text if value.HasField("text") else value.number
        for name, value in request.loss_fn_config_v2.items()
    }
    settings = checked_settings(request.loss_fn, {**request.loss_fn_config, **given})

    examples = []
    for index, datum in enumerate(request.data):
        try:
            examples.append(_read_example(datum, request.loss_fn, config))
        except ValueError as error:
            raise ValueError(f"datum {index}: {error}") from None
    if not examples:
        raise ValueError("the request has no data")
    return Batch(examples, request.loss_fn, settings)


def _read_example(datum: proto.Datum, loss: str, config: ModelConfig) -> Example:
    if not all(chunk.HasField("encoded_text") for chunk in datum.model_input):
        raise ValueError("model_input can hold only tokens, and no images or audio")
    tokens = np.frombuffer(b"".join(chunk.encoded_text.tokens for chunk in datum.model_input), np.int32)
    if not 0 < len(tokens) < config.context_length:
        raise ValueError(f"model_input must have from 1 to {config.context_length - 1} tokens, not {len(tokens)}")

    names = ("target_tokens", *LOSSES[loss].inputs)
    if set(datum.loss_fn_inputs) != set(names):
        raise ValueError(f"{loss} takes the loss_fn_inputs {sorted(names)}, not {sorted(datum.loss_fn_inputs)!s:.200}")
    inputs = {name: _read_tensor(name, datum.loss_fn_inputs[name], len(tokens)) for name in names}
    targets = inputs.pop("target_tokens")

    if targets.ndim == 2 and not LOSSES[loss].takes_several_targets:
        raise ValueError(f"{loss} takes one target at each position, but target_tokens has the shape {targets.shape}")
    _check_ids("model_input", tokens, config)
    _check_ids("target_tokens", targets, config)
    for name, values in inputs.items():
        if values.shape != targets.shape:
            raise ValueError(f"{name} has the shape {values.shape}, but target_tokens has {targets.shape}")
        if not np.isfinite(values).all():
            raise ValueError(f"{name} has values that are not finite")
    if "sequence_ratio_mask" in inputs and not inputs["sequence_ratio_mask"].any():
        raise ValueError("sequence_ratio_mask marks no token")
    return Example(tokens, targets, inputs)


def _check_ids(name: str, ids: np.ndarray, config: ModelConfig) -> None:
    if ids.dtype.kind != "i":
        raise ValueError(f"{name} must be integers, not {ids.dtype}")
    if (outside := ids[(ids < 0) | (ids >= config.vocab_size)]).size:
        raise ValueError(f"{name} has the id {outside[0]}, which is outside the vocabulary of {config.vocab_size}")


def _read_tensor(name: str, tensor: proto.Tensor, positions: int) -> np.ndarray:
    if tensor.dtype not in _DTYPES:
        raise ValueError(f"{name} must be float32 or int64")
    values = np.frombuffer(tensor.dense or tensor.sparse_csr.values, _DTYPES[tensor.dtype])

    shape = tuple(tensor.shape) or values.shape
    if len(shape) > 2 or shape[0] != positions or not 0 < math.prod(shape[1:]) <= MAX_TARGETS:
        raise ValueError(
            f"{name} has the shape {shape}, but model_input has {positions} tokens: "
            f"it must be ({positions},), or ({positions}, k) with k up to {MAX_TARGETS}"
        )
    try:
        return _dense(values, tensor.sparse_csr, shape) if tensor.HasField("sparse_csr") else values.reshape(shape)
    except (ValueError, IndexError):
        raise ValueError(f"the values of {name} do not fit its shape {shape}") from None


def _dense(values: np.ndarray, sparse: proto.SparseCsr, shape: tuple[int, ...]) -> np.ndarray:
    starts = np.frombuffer(sparse.crow_indices, np.int64)
    columns = np.frombuffer(sparse.col_indices, np.int64)
    if len(starts) != shape[0] + 1 or starts[0] != 0 or not starts[-1] == len(columns) == len(values):
        raise ValueError
    rows = np.arange(shape[0]).repeat(np.diff(starts))

    dense = np.zeros(shape, values.dtype)
    dense.flat[np.ravel_multi_index((rows, columns), shape)] = values
    return dense


def write_output(logprobs: Sequence[np.ndarray], loss: float) -> proto.ForwardBackwardOutput:
    output = proto.ForwardBackwardOutput(loss_fn_output_type="ArrayRecord", metrics={"loss:sum": loss})
    for values in logprobs:
        tensor = proto.BatchedTensor(
            data=values.tobytes(),
            offsets=np.array([0, values.nbytes], np.int64).tobytes(),
            dtype=proto.DTYPE_FLOAT32,
            trailing_shape=values.shape[1:],
        )
        output.loss_fn_outputs.add(num_datums=1, fields={"logprobs": tensor})
    return output
