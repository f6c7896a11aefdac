"""The sampling fields that all generation routes share."""

from jax_moe.sampling_params import COLUMNS, SamplingParams
from jax_moe.server.fields import Fields
from jax_moe.textfile import JsonValue

MAX_STOPS = 64
MAX_STOP_LENGTH = 1024


def read_sampling_params(fields: Fields, **settled: JsonValue) -> SamplingParams:
    """`settled` are those that a route names in its own way."""
    values = {name: fields.take(name, column.kind) for name, column in COLUMNS.items()}
    values["logit_bias"] = fields.take("logit_bias", dict)
    values["seed"] = fields.take("seed", int)
    values["ignore_eos"] = fields.take("ignore_eos", bool)
    values["include_stop_str_in_output"] = fields.take("include_stop_str_in_output", bool)
    values["stop"] = fields.take("stop", str, list) or None
    values["stop_token_ids"] = fields.take("stop_token_ids", list)
    for name in ("stop", "stop_token_ids"):
        if isinstance(values[name], list) and len(values[name]) > MAX_STOPS:
            fields.refuse(name, f"can have up to {MAX_STOPS} items")

    given = {name: value for name, value in values.items() if value is not None}
    params = SamplingParams(**given, **settled)
    if any(len(stop) > MAX_STOP_LENGTH for stop in params.stop or ()):
        fields.refuse("stop", f"can have up to {MAX_STOP_LENGTH} characters in a string")
    return params
