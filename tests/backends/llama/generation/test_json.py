"""Whatever a random model writes under a schema is valid, as the jsonschema package judges."""

import json

import jsonschema
import numpy as np
import pytest

from ggsteer import Error, Shift

NODE = {"type": "object", "properties": {"next": {"$ref": "#/$defs/next"}, "n": {"type": "integer"}}, "required": ["n"]}
LIST = {"type": "array", "items": {"$ref": "#"}}


def tagged(tag):
    return {"properties": {"tag": {"const": tag}, "next": {"$ref": "#"}}, "required": ["tag", "next"]}


SCHEMAS = [
    {"anyOf": [tagged("a"), tagged("b"), LIST, {"type": "string"}]},
    {"type": "object"},
    {"type": "string", "minLength": 2, "maxLength": 12},
    {"type": ["string", "null"], "enum": ["👍", "a\nb", "C:\\temp", '"', None]},
    {"type": ["object", "null"], "properties": {"k": {"type": "number"}}, "required": ["k", "other"]},
    {"properties": {name: {"type": "boolean"} for name in "abc"}, "additionalProperties": False},
    {"type": "object", "additionalProperties": {"const": 1}},
    {"type": "array", "minItems": 2, "maxItems": 3},
    {"type": "array", "prefixItems": [{"type": "boolean"}, {"enum": [1, 2]}], "minItems": 2, "maxItems": 2},
    {"type": "array", "items": {"anyOf": [{"type": "null"}, {"type": "string"}]}, "maxItems": 1},
    {"allOf": [{"$ref": "#/$defs/next"}], "$defs": {"next": NODE}, "title": "A list"},
]


@pytest.mark.parametrize("schema", SCHEMAS, ids=range(len(SCHEMAS)))
def test_replies_fit_the_schema(model, schema):
    closing = np.zeros(260, np.float32)
    closing[model.tokenizer.encode_part('"}]\\\n')] = 4  # so that replies end, and strings are tempted to go wrong
    replies = [
        model.chat("a", Shift(closing), json_schema=schema, seed=n, temperature=2, max_tokens=200) for n in range(25)
    ]
    values = [json.loads(reply.text) for reply in replies if reply.finish == "stop"]
    assert len(values) > 12 and len(set(map(str, values))) > 1
    for value in values:
        jsonschema.validate(value, schema)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"properties": {"a": {"type": "string", "pattern": "^]$"}}}, "'pattern'"),
        ({"type": "string", "format": "email"}, "'format'"),
        ({"type": "string", "maxLength": 300}, "256"),
        ({"$ref": "other.json"}, "outside"),
        ({"$ref": "#/$defs/missing"}, "malformed"),
        ({"$ref": "#"}, "refers to itself"),
        ({"anyOf": [LIST, {**LIST, "minItems": 1}]}, "1,024 ways"),
        ({"anyOf": [{"properties": {"a": {"$ref": "#"}}}, {"additionalProperties": {"$ref": "#"}}]}, "1,024 ways"),
        ({"anyOf": [tagged("a"), tagged("a"), {"type": "null"}]}, "1,024 ways"),
        ({"type": ["array", "array"], "items": {"$ref": "#"}}, "1,024 ways"),
        ({"enum": list(range(1025))}, "1,024 ways"),
        ({"enum": []}, "empty"),
        ({"properties": 3}, "malformed"),
    ],
)
def test_what_cannot_be_enforced_is_refused(model, schema, cause):
    with pytest.raises(Error, match=cause):
        model.chat("a", json_schema=schema)
