"""Reads any pickle without importing or calling anything: what it asks for is only recorded.

A class or function becomes a ``Global``, and a call or an instance becomes a ``Record``. The reader
never recurses and hashes only short strings, so deep, cyclic or shared values cost nothing extra.
Code that uses the result must take the same care, and check a value's type before comparing or
printing it.
"""

import pickle
from dataclasses import dataclass
from typing import IO, Any

from ..core.errors import CheckpointError
from .opcodes import Opcodes


@dataclass(eq=False, repr=False, slots=True)
class Global:
    """A class or a function, by name."""

    module: str = ""
    name: str = ""

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    def __repr__(self) -> str:
        return repr(f"{self.module}.{self.name}" if self.name else "unnamed")


@dataclass(eq=False, repr=False, slots=True)
class Record(Global):
    """A call of a ``Global`` that was never made, with the state and items set on its result."""

    args: tuple[object, ...] = ()
    state: object = None
    items: dict[str, object] | None = None


def text(value: object) -> str | None:
    """Return a short string's value, or ``None`` for anything else. Python 2 wrote bytes."""
    if not isinstance(value, bytes):
        return value if isinstance(value, str) else None
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value.decode("latin-1")


def attribute(value: object, *path: str) -> object:
    """Return ``value.a.b`` for the path ``"a", "b"``, or ``None`` if there is no such thing."""
    for name in path:
        state = value.state if isinstance(value, Record) else None
        if isinstance(state, tuple) and len(state) == 2:  # A class with __slots__.
            state = state[0]
        value = state.get(name) if isinstance(state, dict) else None
    return value


def damaged(reason: str) -> CheckpointError:
    """Return the error to raise for a damaged file."""
    return CheckpointError(f"it is damaged: {reason}. Use another copy.")


def load(stream: IO[bytes]) -> object:
    """Return the pickle's root value. Dicts keep only text keys, and sets keep nothing."""
    opcodes = Opcodes(stream)
    machine = _Machine(opcodes)
    try:
        for code, argument in opcodes:
            machine.step(code, argument)
        return machine.stack.pop()
    except (LookupError, TypeError, ValueError):
        raise CheckpointError(
            f"it is damaged near byte {stream.tell():,}, or is not a pickle. Use another copy."
        ) from None


def _codes(names: str) -> frozenset[bytes]:
    return frozenset(getattr(pickle, name) for name in names.split())


_LITERALS = _codes(
    "INT BININT BININT1 BININT2 LONG LONG1 LONG4 FLOAT BINFLOAT STRING BINSTRING SHORT_BINSTRING "
    "BINBYTES SHORT_BINBYTES BINBYTES8 BYTEARRAY8 UNICODE BINUNICODE SHORT_BINUNICODE BINUNICODE8"
)
_PUTS = _codes("PUT BINPUT LONG_BINPUT")
_GETS = _codes("GET BINGET LONG_BINGET")
_IGNORED = _codes("PROTO FRAME READONLY_BUFFER")
_OPAQUE = _codes("EMPTY_SET EXT1 EXT2 EXT4 PERSID NEXT_BUFFER")
_TO_MARK = _codes("TUPLE LIST DICT FROZENSET APPENDS SETITEMS ADDITEMS INST OBJ POP_MARK")
_CONSTANTS = {
    pickle.NONE: None,
    pickle.NEWTRUE: True,
    pickle.NEWFALSE: False,
    pickle.EMPTY_TUPLE: (),
}
_TUPLE_SIZES = {pickle.TUPLE1: 1, pickle.TUPLE2: 2, pickle.TUPLE3: 3}
_UNSET = object()


class _Machine:
    """Pickle's stack machine. Bad input raises ``LookupError``, ``TypeError`` or ``ValueError``."""

    def __init__(self, opcodes: Opcodes) -> None:
        self._opcodes = opcodes
        self.stack: list[object] = []  # Only what is above the latest mark.
        self._below_marks: list[list[object]] = []
        self._memo: list[object] = []

    def step(self, code: bytes, argument: Any) -> None:
        if code in _LITERALS:
            self.stack.append(argument)
        elif code in _PUTS or code == pickle.MEMOIZE:
            self._remember(len(self._memo) if argument is None else argument)
        elif code in _GETS:
            self.stack.append(self._recall(argument))
        elif code == pickle.MARK:
            self._below_marks.append(self.stack)
            self.stack = []
        elif code in _TO_MARK or (code == pickle.POP and not self.stack):
            values, self.stack = self.stack, self._below_marks.pop()
            self._gather(code, argument, values)
        elif code == pickle.POP:
            self.stack.pop()
        elif code not in _IGNORED:
            self.stack.append(self._result(code, argument))

    def _remember(self, index: int) -> None:
        # Picklers number their memo entries in order, so an index cannot exceed the opcode count.
        if not 0 <= index <= self._opcodes.count:
            raise IndexError(index)
        self._memo.extend([_UNSET] * (index + 1 - len(self._memo)))
        self._memo[index] = self.stack[-1]

    def _recall(self, index: int) -> object:
        if index < 0 or self._memo[index] is _UNSET:
            raise IndexError(index)
        return self._memo[index]

    def _gather(self, code: bytes, argument: Any, values: list[object]) -> None:
        """Run an opcode that takes all the ``values`` above the latest mark."""
        match code:
            case pickle.TUPLE:
                self.stack.append(tuple(values))
            case pickle.LIST:
                self.stack.append(values)
            case pickle.DICT:
                self.stack.append(_set_items({}, values))
            case pickle.FROZENSET:
                self.stack.append(Record())
            case pickle.APPENDS:
                _extend(self.stack[-1], values)
            case pickle.SETITEMS:
                _set_items(self.stack[-1], values)
            case pickle.INST:
                self.stack.append(_call(_global(*argument), tuple(values)))
            case pickle.OBJ:
                self.stack.append(_call(values[0], tuple(values[1:])))

    def _result(self, code: bytes, argument: Any) -> object:
        """Run an opcode that takes a fixed number of values, and return what it pushes."""
        if code in _CONSTANTS:
            return _CONSTANTS[code]
        if code in _TUPLE_SIZES:
            return tuple(self._pop(_TUPLE_SIZES[code]))
        match code:
            case pickle.EMPTY_LIST:
                return []
            case pickle.EMPTY_DICT:
                return {}
            case pickle.DUP:
                return self.stack[-1]
            case pickle.GLOBAL | pickle.STACK_GLOBAL:
                return _global(*(argument or self._pop(2)))
            case pickle.REDUCE | pickle.NEWOBJ:
                return _call(*self._pop(2))
            case pickle.NEWOBJ_EX:
                return _call(*self._pop(3)[:2])
            case pickle.BINPERSID:
                return Record(args=tuple(self._pop(1)))
            case pickle.APPEND:
                target, *values = self._pop(2)
                return _extend(target, values)
            case pickle.SETITEM:
                target, *values = self._pop(3)
                return _set_items(target, values)
            case pickle.BUILD:
                return _set_state(*self._pop(2))
        if code in _OPAQUE:
            return Record()
        raise ValueError("unknown opcode")

    def _pop(self, count: int) -> list[object]:
        return [self.stack.pop() for _ in range(count)][::-1]


def _global(module: object, name: object) -> Global:
    module, name = text(module), text(name)
    if module is None or name is None:
        raise TypeError("a name is not text")
    return Global(module, name)


def _call(callee: object, args: object) -> Record:
    if not isinstance(callee, Global) or not isinstance(args, tuple):
        raise TypeError("not a call")
    if callee.module in ("copy_reg", "copyreg") and callee.name in ("_reconstructor", "__newobj__"):
        callee, args = args[0], ()  # How protocols 0 and 1 make an instance.
    if isinstance(callee, Record) or not isinstance(callee, Global):
        return Record(args=args)
    return Record(callee.module, callee.name, args)


def _extend(target: object, values: list[object]) -> object:
    if isinstance(target, list):
        target.extend(values)
    elif not isinstance(target, Record):
        raise TypeError("not a list")
    return target


def _set_items(target: object, values: list[object]) -> object:
    if isinstance(target, Record) and target.items is None:
        target.items = {}
    items = target.items if isinstance(target, Record) else target
    if not isinstance(items, dict):
        raise TypeError("not a dict")
    for key, value in zip(values[::2], values[1::2], strict=True):
        if (name := text(key)) is not None:
            items[name] = value
    return target


def _set_state(target: object, state: object) -> object:
    if not isinstance(target, Record):
        raise TypeError("not an instance")
    target.state = state
    return target
