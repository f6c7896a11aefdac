"""The sampling fields that all generation routes share."""

from jax_moe.sampling_params import DEVICE_PARAMETERS, SamplingParams
from jax_moe.server.parsing.fields import Fields
from jax_moe.text.records import FieldError
from jax_moe.textfile import JsonValue

MAX_STOPS = 64
MAX_STOP_LENGTH = 1024

_KINDS = {name: parameter.kind for name, parameter in DEVICE_PARAMETERS.items()} | {
    "logit_bias": dict,
    "seed": int,
    "ignore_eos": bool,
    "include_stop_str_in_output": bool,
    "stop_token_ids": list,
}


def read_sampling_params(fields: Fields, stop_field: str = "stop", **settled: JsonValue) -> SamplingParams:
    """Take the sampling fields. `settled` has the parameters that the route has read under names of its own."""
    given = {name: fields.take(name, kind) for name, kind in _KINDS.items() if fields.has(name)}
    stop = fields.take(stop_field, str | list[str]) or []
    stop = [stop] if isinstance(stop, str) else stop

    for name, items in ((stop_field, stop), ("stop_token_ids", given.get("stop_token_ids", ()))):
        if len(items) > MAX_STOPS:
            raise FieldError(name, f"can have up to {MAX_STOPS} items")
    if "" in stop:
        raise FieldError(stop_field, "must be strings that are not empty")
    if any(len(text) > MAX_STOP_LENGTH for text in stop):
        raise FieldError(stop_field, f"can have up to {MAX_STOP_LENGTH} characters in a string")
    return SamplingParams(stop=stop, **given, **settled)
