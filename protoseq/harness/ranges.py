"""The types of flags: numbers that know their range, and keywords as people type them."""

import ast
import json
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Annotated, Any, get_args, get_type_hints

from tyro.constructors import PrimitiveConstructorSpec

from mazes import UserError


@dataclass(frozen=True)
class _Range:
    wording: str
    holds: Callable[[float], bool]


def _whole_number(words: list[str]) -> int:
    if words[0].isdigit():
        return int(words[0])
    number = float(words[0])  # people type 1e6
    if not number.is_integer():
        raise ValueError(f"{words[0]} is not a whole number")
    return int(number)


_INT = PrimitiveConstructorSpec[int](
    nargs=1,
    metavar="INT",
    instance_from_str=_whole_number,
    is_instance=lambda value: isinstance(value, int),
    str_from_instance=lambda value: [str(value)],
)


def at_most(limit: int) -> _Range:
    return _Range(f"at most {limit}", lambda x: x <= limit)


Count = Annotated[int, _INT, _Range("at least 1", lambda x: x >= 1), at_most(10**12)]
Size = Annotated[Count, at_most(100_000)]  # of a layer or a batch
Length = Annotated[Count, at_most(1000)]  # of a sequence, or of a list of them
Natural = Annotated[int, _INT, _Range("from 0 to 4294967295", lambda x: 0 <= x < 2**32)]
Positive = Annotated[float, _Range("above 0 and finite", lambda x: 0 < x < math.inf)]
NonNegative = Annotated[float, _Range("at least 0 and finite", lambda x: 0 <= x < math.inf)]
Share = Annotated[float, _Range("from 0 to 1", lambda x: 0 <= x <= 1)]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _ranges(annotation: object) -> list[_Range]:
    if isinstance(annotation, _Range):
        return [annotation]
    return [found for part in get_args(annotation) for found in _ranges(part)]


def check_ranges(args: Any) -> None:
    """Refuse a dataclass of flags in which a number lies outside the range of its type."""
    defaults = {setting.name: setting.default for setting in fields(args)}
    for name, annotation in get_type_hints(type(args), include_extras=True).items():
        for allowed in _ranges(annotation):
            value = getattr(args, name)
            if value == () and defaults[name] != ():
                raise UserError(f"{flag(name)} needs at least one number")
            for number in value if isinstance(value, tuple | list) else [value]:
                if number is not None and not allowed.holds(number):
                    raise UserError(f"{flag(name)} must be {allowed.wording}, not {number}")


def _keywords(words: list[str]) -> dict[str, Any]:
    def value(text: str) -> Any:
        for read in json.loads, ast.literal_eval:
            with suppress(ValueError, SyntaxError):
                return read(text)
        return text

    if len(words) == 1 and isinstance(whole := value(words[0]), dict):
        return whole
    if not all("=" in word for word in words):
        raise ValueError("expected name=value, such as is_slippery=False")
    return {name: value(text) for name, text in (word.split("=", 1) for word in words)}


_KEYWORDS = PrimitiveConstructorSpec[dict](
    nargs="*",
    metavar="NAME=VALUE ...",
    instance_from_str=_keywords,
    is_instance=lambda value: isinstance(value, dict),
    str_from_instance=lambda keywords: [f"{name}={value!r}" for name, value in keywords.items()],
)
Keywords = Annotated[dict, _KEYWORDS]
