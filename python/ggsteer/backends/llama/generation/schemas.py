"""A JSON schema as llama.cpp's converter needs it. By itself, that skips in silence what it cannot enforce."""

import json
from collections.abc import Mapping
from functools import reduce
from operator import getitem
from typing import Any

from ....core.errors import Error
from .schema_limits import check_choices

_LONGEST_SCHEMA = 2**16
_MOST_REPEATS = 256
_NOTES = {"title", "description", "default", "examples", "deprecated", "$schema", "$comment", "$defs", "definitions"}
_COUNTS = {"minItems", "maxItems", "minLength", "maxLength"}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}  # of integers only
_TYPED = {"type", "properties", "required", "additionalProperties", "items", *_COUNTS}
_OF_A_TUPLE = {"type", "prefixItems", "items", "minItems", "maxItems"}
_TYPES = ["object", "array", "string", "number", "boolean", "null"]
_FORMATS = ("date", "time", "date-time", "uuid")


def as_enforced(whole: Mapping[str, Any]) -> str:
    """The same schema as JSON, with every type and member spelled out and all references in one table."""
    referred: dict[str, str] = {}
    table: dict[str, Any] = {}

    def spelled(schema: Any) -> Any:
        keywords = set() if schema is True else schema.keys() - _NOTES
        if not keywords:
            return {}
        if keywords - {"type"} in ({"const"}, {"enum"}):
            return {key: schema[key] for key in keywords - {"type"}}
        if keywords == {"$ref"}:
            place, *path = (pointer := schema["$ref"]).split("/")
            if place != "#":
                raise Error(f"{pointer!r:.80} is outside it")
            if pointer not in referred:
                name = referred[pointer] = f"r{len(referred)}"
                table[name] = spelled(reduce(getitem, path, whole))
            return {"$ref": f"#/$defs/{referred[pointer]}"}
        if keywords == {"anyOf"} or (keywords == {"allOf"} and len(schema["allOf"]) == 1):
            return {"anyOf": list(map(spelled, schema[keywords.pop()]))}
        if isinstance(places := schema.get("prefixItems", schema.get("items")), list):  # a tuple
            fits = schema.get("minItems", 0) <= len(places) <= schema.get("maxItems", _MOST_REPEATS)
            if fits and schema.get("type", "array") == "array" and keywords <= _OF_A_TUPLE:
                return {"type": "array", "items": list(map(spelled, places))}
        enforced = _TYPED | (_BOUNDS if schema.get("type") == "integer" else set())
        if others := keywords - enforced - ({"format"} if schema.get("format") in _FORMATS else set()):
            raise Error(f"a grammar cannot enforce {min(others)!r} there")
        if not all(0 <= schema[key] <= _MOST_REPEATS for key in keywords & _COUNTS):
            raise Error(f"lengths and counts go from 0 to {_MOST_REPEATS}")
        if any(schema.get(f"min{what}", 0) > schema.get(f"max{what}", _MOST_REPEATS) for what in ("Items", "Length")):
            raise Error("a least length or count is above the most")
        result = {key: schema[key] for key in keywords} | {"items": spelled(schema.get("items", True))}
        result.setdefault("type", "object" if "properties" in schema else _TYPES)
        others, members = schema.get("additionalProperties", True), dict(schema.get("properties", {}))
        members |= {name: others for name in schema.get("required", ()) if name not in members}
        result["properties"] = {name: spelled(member) for name, member in members.items()}
        return result | {"additionalProperties": False if members or others is False else spelled(others)}

    try:
        if len(json.dumps(whole)) > _LONGEST_SCHEMA:
            raise Error(f"it is longer than {_LONGEST_SCHEMA:,} characters")
        root = spelled(whole)
        check_choices(root, lambda pointer: table[pointer.rpartition("/")[2]])
        return json.dumps({**root, "$defs": table}, allow_nan=False)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as fault:
        reason = fault if isinstance(fault, Error) else f"it is malformed ({fault!r:.100})"
        raise Error(f"The JSON schema is not usable: {reason}.") from fault
