"""Checks a request's fields against the types that the `openai` package publishes. Each is honoured or refused."""

import functools
import reprlib
import typing
from collections.abc import Iterator, Mapping
from typing import Any

import pydantic

from hf_lowbit_cli.serving.errors import ApiError

LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key", "prompt_cache_retention")
"""They change no answer at OpenAI either."""
NEUTRAL: dict[str, tuple[Any, ...]] = {
    "background": (False,),
    "chunking_strategy": ("auto",),
    "include": ([],),
    "modalities": (["text"],),
    "service_tier": ("auto", "default"),
    "store": (False,),
    "suffix": ("",),
    "truncation": ("disabled",),
    "verbosity": ("medium",),
}
"""Of fields that a route does not honour, the values that ask for nothing."""
ADVICE = {
    **dict.fromkeys(("previous_response_id", "conversation", "store"), "It keeps no answers: send the whole chat"),
    **dict.fromkeys(("functions", "function_call"), "Use tools and tool_choice"),
}


def _drain(value: Any) -> None:
    """pydantic checks an `Iterable` only as it is read."""
    if isinstance(value, dict | list | Iterator):
        for item in value.values() if isinstance(value, dict) else value:
            _drain(item)


def without_nulls(value: Any) -> Any:
    """Clients send an unset field as null, as when they send an answer back."""
    return {key: one for key, one in value.items() if one is not None} if isinstance(value, dict) else value


@functools.cache
def _adapter(kind: Any) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(kind)


def check_type(name: str, value: Any, kind: Any) -> None:
    try:
        _drain(_adapter(kind).validate_python(value, strict=True))
    except pydantic.ValidationError as error:
        # Of a union's members, the one whose tag fits has no complaint about a literal.
        worst = min(error.errors(), key=lambda one: (one["type"] == "literal_error", -len(one["loc"])))
        place = ".".join(str(part) for part in worst["loc"] if str(part).isdigit() or str(part).islower())
        reason = worst["msg"].replace("Input should", "it must")
        reason += "" if worst["type"] == "missing" else f", not {reprlib.repr(worst['input'])}"
        raise ApiError(name, f"at {place}, {reason}" if place and "[" not in place else reason) from None


def between(least: float, most: float, kind: type = float) -> Any:
    return typing.Annotated[kind, pydantic.Field(ge=least, le=most)]


def at_least(least: int) -> Any:
    return typing.Annotated[int, pydantic.Field(ge=least)]


class Fields:
    """The fields that a route honours."""

    def __init__(self, published: Any, as_published: str, own: Mapping[str, Any], required: tuple[str, ...]) -> None:
        """`own` has the types of the fields that OpenAI lacks, or whose range it states only in prose."""
        hints = typing.get_type_hints(published) if published else {}
        self.known, self.required = hints.keys(), required
        names = [*as_published.split(), *(label for label in LABELS if label in hints)]
        self.kinds = {"model": str} | {name: hints[name] for name in names} | dict(own)

    def checked(self, body: object) -> dict[str, Any]:
        """The fields that ask for something."""
        if not isinstance(body, dict):
            raise ApiError(None, "the request must be a JSON object")
        fields = {}
        for name, value in without_nulls(body).items():
            if name in self.kinds:
                check_type(name, value, self.kinds[name])
                fields[name] = value
            elif name not in self.known:
                raise ApiError(name[:100], "this route has no such field", code="unknown_parameter")
            elif value not in NEUTRAL.get(name, ()):
                message = f"this server does not support it. {ADVICE.get(name, 'Leave it out')}"
                raise ApiError(name, message, code="unsupported_parameter")
        for name in self.required:
            if name not in fields:
                raise ApiError(name, "it must be given", code="missing_required_parameter")
        return fields
