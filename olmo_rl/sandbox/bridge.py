"""Calls between a test and the program that it tests, which run in different processes.

So the program never sees what the test expects, and every comparison is made by the test. Data crosses as a copy.
Any other object stays where it is, and the other side gets a `Remote`, which equals no data.
"""

import operator
from collections.abc import Callable
from typing import Any

from olmo_rl.sandbox import values
from olmo_rl.sandbox.channel import Channel
from olmo_rl.sandbox.values import SCALARS

TEST_MODULE = "test"

_WITH_ANY_ARGUMENTS: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in (bool, int, float, str, repr, len, hash, iter, next, reversed)},
    **{name: getattr(operator, name) for name in ("call", "getitem", "setitem", "delitem", "index", "neg", "abs")},
    **{name: getattr(operator, name) for name in ("add", "mul", "pow")},
    "getattr": getattr,
    "setattr": setattr,
}
# With data as their other operand, these would show the expected value to the program, or let it decide the test.
_BETWEEN_REMOTES: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "sub", "truediv", "matmul")},
    "eq": lambda first, second: first == second and not any(each == object() for each in (first, second)),
    "instancecheck": lambda cls, instance: isinstance(instance, cls),
}


class Broken(BaseException):
    """The other side has gone, or sent nonsense."""


class Remote:
    """An object on the other side."""

    __slots__ = ("_remote_bridge", "_remote_handle")


def _forward(operation: str) -> Callable[..., Any]:
    def method(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if operation in _BETWEEN_REMOTES and not isinstance(arguments[0], Remote):
            return False if operation == "instancecheck" else NotImplemented
        return self._remote_bridge.request(operation, [self, *arguments], keywords)

    return method


for _operation in (*_WITH_ANY_ARGUMENTS, *_BETWEEN_REMOTES):
    setattr(Remote, f"__{_operation}__", _forward(_operation))


class Bridge:
    """One side. While it waits for an answer it serves the other side's requests, so a test can pass a callback."""

    def __init__(self, channel: Channel, *, guards_secrets: bool) -> None:
        self.is_broken = False
        """Stays true even if the test catches `Broken`."""
        self.operations = _WITH_ANY_ARGUMENTS | _BETWEEN_REMOTES
        if guards_secrets:
            self.operations |= {"getattr": _guarded(getattr), "setattr": _guarded(setattr)}
        self._channel = channel
        self._ours: dict[int, Any] = {}
        self._theirs: dict[int, Any] = {}
        self._their_error_classes: dict[type, int] = {}

    def request(self, operation: str, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        passed = [*arguments, *keywords.values()]
        message = ("request", operation, self._encode_all(passed), list(keywords))
        try:
            self._channel.send(message)
            outcome, result, changes = self.serve()
            for place, changed in changes:
                values.overwrite(passed[place], self._decode(changed))
            result = passed[result] if outcome == "argument" else self._decode(result)
            if outcome == "raised" and not isinstance(result, Exception):
                raise TypeError
        except Exception:
            self.is_broken = True
            raise Broken from None
        if outcome == "raised":
            raise result
        return result

    def serve(self) -> Any:
        """Answers requests until something else arrives."""
        while (message := self._channel.receive())[0] == "request":
            self._channel.send(self._answer(*message[1:]))
        return message

    def _answer(self, operation: str, encoded: list[Any], keyword_names: list[str]) -> tuple[str, Any, list[Any]]:
        passed = self._decode_all(encoded)
        count = len(passed) - len(keyword_names)
        try:
            keywords = dict(zip(keyword_names, passed[count:], strict=True))
            outcome, result = "returned", self.operations[operation](*passed[:count], **keywords)
        except Exception as error:
            outcome, result = "raised", error
        # The caller must see what was done to its lists and dicts, and get back the very one that it passed.
        changes = []
        for place, argument in enumerate(passed):
            if type(argument) not in SCALARS:
                if (now := self._encode(argument)) != encoded[place]:
                    changes.append((place, now))
                if argument is result and outcome == "returned":
                    outcome, result = "argument", place
        return outcome, self._encode(result), changes

    def _encode(self, value: Any) -> Any:
        """A scalar as it is; anything else as a tuple that begins with its kind."""
        cls = type(value)
        if cls in SCALARS:
            return value
        if cls is list:
            return ("list", self._encode_all(value))
        if cls is Remote:
            return ("yours", value._remote_handle)
        if isinstance(value, Exception):
            return ("error", self._encode(cls), self._encode_all(list(value.args)))
        if isinstance(value, type):
            if name := values.class_name(value):
                return ("class", name)
            if value in self._their_error_classes:
                return ("yours", self._their_error_classes[value])
            if issubclass(value, Exception):  # `except` takes only a real class.
                base = next(base for base in value.__bases__ if issubclass(base, Exception))
                return ("error class", self._keep(value), value.__name__, self._encode(base))
        if copied := values.take_apart(value):
            return ("copy", copied[0], self._encode_all(copied[1]))
        return ("mine", self._keep(value))

    def _decode(self, encoded: Any) -> Any:
        if type(encoded) in SCALARS:
            return encoded
        kind, *fields = encoded
        if kind == "list":
            return self._decode_all(fields[0])
        if kind == "copy":
            return values.put_together(fields[0], self._decode_all(fields[1]))
        if kind == "class":
            return values.find_class(fields[0])
        if kind == "yours":
            return self._ours[fields[0]]
        if kind == "error":
            cls = _error_class(self._decode(fields[0]))
            error = cls.__new__(cls)  # Its constructor may take other arguments than it keeps.
            error.args = tuple(self._decode_all(fields[1]))
            return error
        handle = fields[0]
        if handle not in self._theirs:
            if kind == "error class":
                self._theirs[handle] = type(fields[1], (_error_class(self._decode(fields[2])),), {})
                self._their_error_classes[self._theirs[handle]] = handle
            else:
                remote = self._theirs[handle] = Remote()
                object.__setattr__(remote, "_remote_bridge", self)
                object.__setattr__(remote, "_remote_handle", handle)
        return self._theirs[handle]

    def _encode_all(self, items: list[Any]) -> list[Any]:
        return items if SCALARS.issuperset(map(type, items)) else [self._encode(item) for item in items]

    def _decode_all(self, items: list[Any]) -> list[Any]:
        return list(items) if SCALARS.issuperset(map(type, items)) else [self._decode(item) for item in items]

    def _keep(self, value: Any) -> int:
        self._ours[id(value)] = value
        return id(value)


def _error_class(value: Any) -> Any:
    if not (isinstance(value, type) and issubclass(value, Exception)):
        raise TypeError("It is no exception class.")
    return value


def _guarded(access: Callable[..., Any]) -> Callable[..., Any]:
    """Only the public attributes of the test's own classes: a function's globals or a frame would show everything."""

    def guarded(target: Any, name: str, *value: Any) -> Any:
        if type(name) is not str or name.startswith("_") or type(target).__module__ != TEST_MODULE:
            raise AttributeError(name)
        return access(target, name, *value)

    return guarded
