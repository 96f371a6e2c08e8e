"""A JSON schema as a llama.cpp grammar, for the keywords that one can enforce.

llama-cpp-python's converter skips keywords in silence, lets invalid strings through, and can loop for ever.
"""

import json
from collections.abc import Mapping
from functools import reduce
from operator import getitem
from typing import Any

from ....core.errors import Error
from .schema_limits import check_choices

_LONGEST_SCHEMA = 2**16
_MOST_REPEATS = 256  # llama.cpp refuses more
_TYPES = ["object", "array", "string", "number", "integer", "boolean", "null"]
_NOTES = {"title", "description", "default", "examples", "deprecated", "$schema", "$comment", "$defs", "definitions"}
_TYPED = {"type", "properties", "required", "additionalProperties", "items", "minItems", "maxItems"}
_TYPED |= {"minLength", "maxLength"}
_PRIMITIVES = r"""
ws ::= | " " | "\n" [ \t]{0,20}
char ::= [^"\\\x00-\x1F] | "\\" (["\\/bfnrt] | "u" [0-9a-fA-F]{4})
integer ::= "-"? ("0" | [1-9] [0-9]{0,15})
number ::= integer ("." [0-9]{1,16})? ([eE] [-+]? [0-9]{1,2})?
boolean ::= "true" | "false"
null ::= "null"
string ::= "\"" char* "\""
member ::= string ":" ws value
object ::= "{" ws (member ("," ws member)* ws)? "}"
value ::= object | "[" ws (value ("," ws value)* ws)? "]" | string | number | boolean | null
"""


def json_grammar(schema: Mapping[str, Any]) -> str:
    try:
        if len(json.dumps(schema)) > _LONGEST_SCHEMA:
            raise Error(f"it is longer than {_LONGEST_SCHEMA:,} characters")
        writer = _Writer(schema)
        root = writer.rule(schema)
        check_choices(schema, writer.resolve)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as fault:
        reason = fault if isinstance(fault, Error) else f"it is malformed ({fault!r:.100})"
        raise Error(f"The JSON schema is not usable: {reason}.") from fault
    return f"root ::= {root}{_PRIMITIVES}" + "".join(f"r{n} ::= {body}\n" for n, body in enumerate(writer.bodies))


class _Writer:
    def __init__(self, whole: Mapping[str, Any]) -> None:
        self._whole = whole
        self._referred: dict[str, int] = {}
        self.bodies: list[str] = []

    def rule(self, schema: Any) -> str:
        keywords = set() if schema is True else schema.keys() - _NOTES
        if not keywords:
            return "value"
        if keywords - {"type"} in ({"const"}, {"enum"}):
            return self._either([_literal(value) for value in schema.get("enum", [schema.get("const")])])
        if keywords == {"$ref"}:
            return self._reference(schema["$ref"])
        if keywords == {"anyOf"} or (keywords == {"allOf"} and len(schema["allOf"]) == 1):
            return self._either(list(map(self.rule, schema[keywords.pop()])))
        if others := keywords - _TYPED:
            raise Error(f"a grammar cannot enforce {min(others)!r} there")
        kinds = schema.get("type", "object" if "properties" in schema else _TYPES)
        return self._either([self._typed(kind, schema) for kind in ([kinds] if isinstance(kinds, str) else kinds)])

    def _typed(self, kind: str, schema: Mapping[str, Any]) -> str:
        if kind not in _TYPES:
            raise Error(f"{kind!r} is not a type")
        if kind == "string":
            return f'"\\"" char{_repeats(schema.get("minLength", 0), schema.get("maxLength"))} "\\""'
        if kind == "array":
            item = self.rule(schema.get("items", True))
            return f'"[" ws {_list(item, schema.get("minItems", 0), schema.get("maxItems"))} "]"'
        return f'"{{" ws {self._members(schema)} "}}"' if kind == "object" else kind

    def _members(self, schema: Mapping[str, Any]) -> str:
        """The named ones in their order, and others only where none is named."""
        required, others = schema.get("required", []), schema.get("additionalProperties", True)
        named = dict(schema.get("properties", {}))
        named |= {name: others for name in required if name not in named}
        if not named:
            return "" if others is False else _list(f'string ":" ws {self.rule(others)}', 0, None)
        first = later = ""  # the remaining members, before any has been written and after
        for name, part in reversed(named.items()):
            member, is_optional = f'{_literal(name)} ":" ws {self.rule(part)}', name not in required
            first = self._either([f"{member} {later}", *[first] * is_optional])
            later = self._either([f'("," ws {member}){"?" * is_optional} {later}'])
        return f"{first} ws"

    def resolve(self, pointer: str) -> Any:
        place, *path = pointer.split("/")
        if place != "#":
            raise Error(f"{pointer!r:.80} is outside it")
        return reduce(getitem, path, self._whole)

    def _reference(self, pointer: str) -> str:
        if pointer not in self._referred:
            self._referred[pointer] = index = len(self.bodies)
            self.bodies.append("")  # it may refer to itself
            self.bodies[index] = self.rule(self.resolve(pointer))
        return f"r{self._referred[pointer]}"

    def _either(self, choices: list[str]) -> str:
        if not choices:
            raise Error("it has an empty list of choices")
        self.bodies.append(" | ".join(f"({choice})" if choice else '""' for choice in choices))
        return f"r{len(self.bodies) - 1}"


def _literal(value: Any) -> str:
    return json.dumps(json.dumps(value, ensure_ascii=False, allow_nan=False), ensure_ascii=False)


def _list(item: str, least: int, most: int | None) -> str:
    _repeats(least, most)
    if most == 0:
        return ""
    more = _repeats(max(least - 1, 0), most and most - 1)
    return f'({item} ("," ws {item}){more} ws){"?" * (least == 0)}'


def _repeats(least: int, most: int | None) -> str:
    if not 0 <= least <= (least if most is None else most) <= _MOST_REPEATS:
        raise Error(f"lengths and counts go from 0 to {_MOST_REPEATS}, the least first")
    return f"{{{least:d},}}" if most is None else f"{{{least:d},{most:d}}}"
