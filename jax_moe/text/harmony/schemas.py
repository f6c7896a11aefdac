"""A tool's JSON schema, rewritten in the few keywords that `openai-harmony` understands.

The library prints `any` for references, `anyOf`, `allOf`, constants and more, which pydantic writes all the time. It
prints the items of a list under `type` as they are, so any type that fits on a line is passed to it in that way.
"""

import json
from urllib.parse import unquote

from jax_moe.textfile import JsonObject, JsonValue

MAX_DEPTH = 48
MAX_CHARACTERS = 1 << 20  # Of all tools, with their references written out.

_COMMENTS = ("title", "description", "default", "examples")
_SCALARS = {"string": "string", "number": "number", "integer": "number", "boolean": "boolean", "null": "null"}
_INDENT = 4  # For each level of depth.
_LEAST_CHARACTERS = 32  # What a schema is charged even if it is empty.


class SchemaSimplifier:
    """Simplifies the schemas of one request's tools, and limits their size together."""

    def __init__(self) -> None:
        self._characters = 0
        self._root: JsonObject = {}

    def simplify(self, schema: JsonObject) -> JsonObject:
        self._root = schema
        return self._simplify(schema, enclosing=("#",), depth=0)

    def _simplify(self, schema: JsonValue, enclosing: tuple[str, ...], depth: int) -> JsonObject:
        """Simplify a part of a schema. `enclosing` are the references that are being written out around it."""
        schema, enclosing = self._flatten(schema, enclosing, depth)
        comments = {name: schema[name] for name in _COMMENTS if name in schema}
        body = {name: value for name, value in schema.items() if name not in _COMMENTS}

        if "$ref" in body:
            simple = _inline(f"object /* the enclosing {_name_of(body['$ref'])} again */")
        elif variants := _variants(body):
            simple = _union([self._simplify(each, enclosing, depth + 1) for each in variants], "oneOf" in body)
        else:
            simple = self._single_type(body, enclosing, depth + 1)

        self._charge([comments, simple.get("type"), simple.get("enum"), list(simple.get("properties", ()))])
        lines = 1 + len(comments) + len(_list(comments.get("examples")))
        self.count(lines * _INDENT * depth)
        return simple | comments

    def _flatten(self, schema: JsonValue, enclosing: tuple[str, ...], depth: int) -> tuple[JsonObject, tuple[str, ...]]:
        """Merge `$ref` and `allOf` into the schema. Only a reference to an enclosing schema stays."""
        if depth > MAX_DEPTH:
            raise ValueError(f"a tool's parameters are nested more than {MAX_DEPTH} deep")
        if not isinstance(schema, dict):
            return {}, enclosing

        self._charge(list(schema))
        own = dict(schema)
        parts = _list(own.pop("allOf", None))
        reference = own.pop("$ref", None)
        if reference in enclosing:
            own["$ref"] = reference
        elif reference is not None:
            parts.append(self._look_up(reference))
            enclosing = (*enclosing, reference)

        merged: JsonObject = {}
        followed = set(enclosing)
        for part in parts:
            flat, references = self._flatten(part, enclosing, depth + 1)
            merged = _merge(merged, flat)
            followed.update(references)
        return _merge(merged, own), tuple(followed)

    def _look_up(self, reference: JsonValue) -> JsonValue:
        refusal = ValueError(f"a tool's parameters have the $ref {reference!r:.80}, which is not a path inside them")
        if not isinstance(reference, str) or not reference.startswith("#/"):
            raise refusal

        found: JsonValue = self._root
        for step in reference.split("/")[1:]:
            name = unquote(step).replace("~1", "/").replace("~0", "~")
            try:
                found = found[int(name) if isinstance(found, list) else name]
            except (LookupError, TypeError, ValueError):
                raise refusal from None
        return found

    def _single_type(self, schema: JsonObject, enclosing: tuple[str, ...], depth: int) -> JsonObject:
        kind = schema.get("type")
        values = [schema["const"]] if "const" in schema else _list(schema.get("enum"))
        if values:
            if all(isinstance(value, str) for value in values):
                return {"type": "string", "enum": values}
            return _inline(*map(_literal, values))

        if kind == "object" or (kind is None and "properties" in schema):
            return self._object(schema, enclosing, depth)
        if kind == "array" or (kind is None and "items" in schema):
            return self._array(schema, enclosing, depth)
        if kind == "null":
            return _inline("null")
        return {"type": kind} if isinstance(kind, str) else {}

    def _object(self, schema: JsonObject, enclosing: tuple[str, ...], depth: int) -> JsonObject:
        properties = dict(_dict(schema.get("properties")))
        required = [name for name in _list(schema.get("required")) if isinstance(name, str)]
        if other_values := _dict(schema.get("additionalProperties")):
            properties["[key: string]"] = other_values
            required.append("[key: string]")

        self._charge(required)
        simple = {name: self._simplify(value, enclosing, depth) for name, value in properties.items()}
        return {"type": "object", "properties": simple, "required": required}

    def _array(self, schema: JsonObject, enclosing: tuple[str, ...], depth: int) -> JsonObject:
        if positions := _list(schema.get("prefixItems")) or _list(schema.get("items")):
            members = [self._simplify(each, enclosing, depth) for each in positions]
            lines = [_one_line(member) for member in members]
            if all(lines):
                return _inline(f"[{', '.join(lines)}]")
            return {"type": "array", "items": {"oneOf": members}}

        if "items" not in schema:
            return {"type": "array"}
        items = self._simplify(schema["items"], enclosing, depth)
        if isinstance(items.get("type"), list) and len(items["type"]) > 1:
            items = _inline(f"({_one_line(items)})")
        return {"type": "array", "items": items}

    def _charge(self, written: JsonValue) -> None:
        """Count what is written as it is written, since a few nested references can stand for any size."""
        self.count(max(_LEAST_CHARACTERS, len(_literal(written))))

    def count(self, characters: int) -> None:
        """Add to the length of the tools' section of the prompt, and refuse one that is too long."""
        self._characters += characters
        if self._characters > MAX_CHARACTERS:
            raise ValueError(f"the tools have more than {MAX_CHARACTERS} characters once written out")


def _variants(schema: JsonObject) -> list[JsonValue]:
    """Return the alternatives of a union, each with what they all share. A schema that is no union has none."""
    for keyword in ("oneOf", "anyOf"):
        if alternatives := _list(schema.get(keyword)):
            shared = {name: value for name, value in schema.items() if name != keyword}
            return [_merge(shared, _dict(each)) for each in alternatives]

    if schema.get("nullable") is True:
        return [schema | {"nullable": False}, {"type": "null"}]
    return [{"type": kind} if kind == "null" else schema | {"type": kind} for kind in _list(schema.get("type"))]


def _union(variants: list[JsonObject], one_a_line: bool) -> JsonObject:
    distinct = list({_literal(variant): variant for variant in variants}.values())
    if len(distinct) == 1:
        return distinct[0]

    lines = [_one_line(variant) for variant in distinct]
    if one_a_line or not all(lines) or any("description" in variant for variant in distinct):
        return {"oneOf": distinct}
    return _inline(*lines)


def _one_line(simple: JsonObject) -> str:
    """Return a simplified schema as a type on one line, or "" if it needs several."""
    kind = simple.get("type")
    if "oneOf" in simple or kind == "object":
        return ""
    if isinstance(kind, list):
        return " | ".join(kind)
    if "enum" in simple:
        return " | ".join(map(_literal, simple["enum"]))
    if kind != "array":
        return _SCALARS.get(kind or "", "any")

    items = simple.get("items", {})
    line = _one_line(items)
    return f"({line})[]" if "enum" in items else line and f"{line}[]"


def _merge(first: JsonObject, second: JsonObject) -> JsonObject:
    merged = first | second
    if "properties" in first and "properties" in second:
        merged["properties"] = _dict(first["properties"]) | _dict(second["properties"])
    if "required" in first and "required" in second:
        merged["required"] = _list(first["required"]) + _list(second["required"])
    return merged


def _inline(*alternatives: str) -> JsonObject:
    return {"type": list(dict.fromkeys(alternatives))}


def _name_of(reference: str) -> str:
    return "parameters" if reference == "#" else reference.rpartition("/")[2]


def _literal(value: JsonValue) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _list(value: JsonValue) -> list[JsonValue]:
    return list(value) if isinstance(value, list | tuple) else []


def _dict(value: JsonValue) -> JsonObject:
    return value if isinstance(value, dict) else {}
