"""Refusing a JSON schema that llama.cpp could not follow in time.

Its grammars carry every way of reading the text so far. Where a schema's choices begin alike and contain further such
choices, the ways multiply at each level, and one token can take minutes.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from ....core.errors import Error

MOST_CHOICES = 1024
_MOST_WORK = 100_000  # choices that are looked at in all
_ANYTHING: Mapping[str, Any] = {}
_LITERAL: Mapping[str, Any] = {"type": "null"}


class _Member(NamedTuple):
    name: str | None  # None stands for any
    schema: Any
    is_required: bool


def check_choices(whole: Mapping[str, Any], resolve: Callable[[str], Any]) -> None:
    """Walks the places in a document, with all the schemas that a value there could be following at once.

    Each required member must be among the properties, as `as_enforced` sees to.
    """
    pending: list[Sequence[Any]] = [[whole]]
    seen, work = set(), 0
    while pending:
        every = (each for schema in pending.pop() for each in _choices(schema, resolve))
        try:
            choices = list(islice(every, MOST_CHOICES + 1))
        except RecursionError as fault:
            raise Error("it refers to itself with no array or object in between") from fault
        work += len(choices)
        if len(choices) > MOST_CHOICES or work > _MOST_WORK:
            raise Error(
                f"a value can be read in more than {MOST_CHOICES:,} ways. Give fewer choices, and let those of a "
                "nested anyOf begin differently, such as with a required property that is a const"
            )
        key = tuple(sorted(map(id, choices)))
        if key not in seen:
            seen.add(key)
            pending += [[each.get("items", True) for each in choices if _may_be("array", each)]]
            pending += _member_places([_members(each) for each in choices if _may_be("object", each)])


def _choices(schema: Any, resolve: Callable[[str], Any]) -> Iterator[Mapping[str, Any]]:
    if schema is True:
        yield _ANYTHING
    elif isinstance(schema, list):  # a tuple's places, any of which may be the one
        yield from _choices({"anyOf": schema}, resolve)
    elif "$ref" in schema:
        yield from _choices(resolve(schema["$ref"]), resolve)
    elif "enum" in schema or "const" in schema:
        yield from [_LITERAL] * len(schema.get("enum", [None]))
    elif "anyOf" in schema:
        for choice in schema["anyOf"]:
            yield from _choices(choice, resolve)
    else:
        kinds = schema.get("type")
        yield from [schema] * (max(map(kinds.count, kinds)) if isinstance(kinds, list) else 1)


def _may_be(kind: str, schema: Mapping[str, Any]) -> bool:
    kinds = schema.get("type", "object" if "properties" in schema else kind)
    return kind == kinds or (isinstance(kinds, list) and kind in kinds)


def _members(schema: Mapping[str, Any]) -> list[_Member]:
    required, others = schema.get("required", []), schema.get("additionalProperties", True)
    members = [_Member(name, part, name in required) for name, part in schema.get("properties", {}).items()]
    return members or ([] if others is False else [_Member(None, others, False)])


def _member_places(objects: list[list[_Member]]) -> Iterator[list[Any]]:
    """Objects stop competing at the first required member whose name, or constant value, tells them apart."""
    groups = [objects]
    while groups:
        group = [members for members in groups.pop() if members]
        if len(group) > 1 and all(members[0].is_required for members in group):
            are_constant = all(_constant(members[0].schema) for members in group)
            alike: dict[object, list[list[_Member]]] = {}
            for members in group:
                alike.setdefault((members[0].name, are_constant and _constant(members[0].schema)), []).append(members)
            yield from ([members[0].schema for members in same] for same in alike.values())
            groups += ([members[1:] for members in same] for same in alike.values())
            continue
        by_name: dict[str | None, list[Any]] = {}
        for member in (member for members in group for member in members):
            by_name.setdefault(member.name, []).append(member.schema)
        yield from (schemas + by_name.get(None, []) * (name is not None) for name, schemas in by_name.items())


def _constant(schema: Any) -> str | None:
    values = schema is not True and schema.get("enum", [schema["const"]] if "const" in schema else [])
    return json.dumps(values[0]) if values and len(values) == 1 else None
