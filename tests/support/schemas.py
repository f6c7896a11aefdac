"""Varied JSON schemas. Each bounds its values, so that even a model that says noise comes to an end."""

import random

_NAMES = ["id", "name", "größe", "a b", 'q"', "名前", "<|end|>", "x/y"]
_CONSTANTS = ["red", "", "é😀", "a\nb", '"', "<|return|>", 0, -1.5, True, None, [1], {"k": "v"}]
_PATTERNS = ["^[a-f]{2}$", r"^\d{2}-[A-Z]$", "^(yes|no)$", r"^[\"\\]$"]


def _scalar(rng: random.Random) -> dict:
    low = rng.randint(-99, 99)
    length = rng.randint(0, 4)
    return rng.choice(
        [
            {"type": "boolean"},
            {"type": ["boolean", "null"]},
            {"type": "integer", "minimum": low, "maximum": low + rng.randint(0, 999)},
            {"type": "integer", "exclusiveMinimum": low, "exclusiveMaximum": low + 30, "multipleOf": 7},
            {"type": "number", "minimum": low, "maximum": low + 2, "multipleOf": 0.5},
            {"type": "string", "minLength": length, "maxLength": length + rng.randint(0, 6)},
            {"type": "string", "pattern": rng.choice(_PATTERNS)},
            {"type": "string", "format": "ipv4"},
            {"enum": rng.sample(_CONSTANTS, 3)},
            {"const": rng.choice(_CONSTANTS)},
        ]
    )


def _schema(rng: random.Random, depth: int, definitions: dict) -> dict:
    kind = rng.choice(["object", "object", "array", "tuple", "union", "reference", "scalar"]) if depth else "scalar"
    if kind == "scalar":
        return _scalar(rng)

    first = _schema(rng, depth - 1, definitions)
    second = _scalar(rng)
    if kind == "object":
        names = rng.sample(_NAMES, 2)
        properties = dict(zip(names, (first, second), strict=True))
        required = names[: rng.randint(0, 2)]
        return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}
    if kind == "array":
        return {"type": "array", "items": first, "minItems": rng.randint(0, 2), "maxItems": 2}
    if kind == "tuple":
        return {"type": "array", "prefixItems": [first, second], "items": False, "minItems": 1}
    if kind == "union":
        return {"anyOf": [first, second]}

    name = f"Part{len(definitions)}"
    definitions[name] = first
    return {"$ref": f"#/$defs/{name}"}


def varied_schema(seed: int) -> dict:
    definitions = {}
    schema = _schema(random.Random(seed), 2, definitions)
    return schema | {"$defs": definitions, "title": f"Schema {seed}"}
