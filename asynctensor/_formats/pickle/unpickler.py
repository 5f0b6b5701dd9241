"""Read a pickle of any protocol without importing or running anything that it names.

The standard unpicklers cannot do this job, even with `find_class` replaced: they read every payload, lose its
offset, hash whatever is given as a key and set attributes on any object. Here a global is looked up in a fixed
table, and gives a stand-in that only records what the call describes. Any other gives an `Unreadable`, which
ignores all that is done to it.
"""

import codecs
import pickle as op
import re
import struct
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from asynctensor._errors import FormatError, LimitError
from asynctensor._formats.cursor import Cursor
from asynctensor._formats.limits import Budget, budget_of, quoted

_T = TypeVar("_T")

MAX_INT_BYTES = 1024
MAX_KEY_LENGTH = 1 << 16
_MAX_KEY_ITEMS = 16
_SHORT_BYTES = 256  # longer strings may be payloads, and are stepped over
_STEPS_AT_ONCE = 10_000  # between two looks at the budget, which takes a lock
_PART = "the pickle"
_CONTAINERS = (list, tuple, dict)
_PYTHON_2_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
_PYTHON_2_STRING = re.compile(rb"""(['"])((?:[^\\]|\\[\\'"nrt]|\\x[0-9a-f]{2})*+)""", re.DOTALL)


class StandIn:
    """Takes the place of an object that is not a built-in value."""

    __slots__ = ()

    def set_state(self, state: object, reader: "Unpickler") -> bool:
        """Take what `__setstate__` would, and say whether it fits."""
        return False

    def plain(self, reader: "Unpickler") -> object:
        """The built-in value or NumPy scalar to give to the user."""
        raise reader.damaged("has a part of a tensor where a value belongs")


@dataclass(slots=True, eq=False)
class Unreadable(StandIn):
    """What is sound, but has no stand-in. It is an error only for a caller who asks for it."""

    description: str  # as in "a sparse tensor"

    def set_state(self, state: object, reader: "Unpickler") -> bool:
        return True

    def plain(self, reader: "Unpickler") -> object:
        return self


@dataclass(slots=True, eq=False)
class Global(StandIn):
    """A class or function. `call` gives NotImplemented for arguments that the real one is never saved with."""

    name: str
    call: "Callable[[tuple[Any, ...], Unpickler], object] | None" = None

    def plain(self, reader: "Unpickler") -> object:
        return Unreadable(f"the class or function {quoted(self.name)}")


def made_by(name: str) -> Unreadable:
    return Unreadable(f"an object made by {quoted(name)}")


@dataclass(slots=True, eq=False)
class Constant(StandIn):
    """A value whose comparisons could raise or warn, kept apart until the tree is built."""

    value: object

    def plain(self, reader: "Unpickler") -> object:
        return self.value


@dataclass(slots=True, eq=False)
class Run(StandIn):
    """Bytes or a long string, left in the file until they are known to be no payload.

    "latin-1" is bytes that protocol 2 has stored as UTF-8 text; "python 2" may be either bytes or text.
    """

    offset: int
    nbytes: int
    kind: Literal["bytes", "text", "latin-1", "python 2"]
    stored: bytes | None = None
    value: str | bytes | None = None
    escaped: bool = False  # so only `stored` has the bytes, and not the file

    def raw(self, reader: "Unpickler") -> bytes:
        return reader.cursor.take_skipped(self.offset, self.nbytes) if self.stored is None else self.stored

    def plain(self, reader: "Unpickler") -> str | bytes:
        if self.value is None:
            raw = self.raw(reader)
            try:
                if self.kind == "bytes":
                    self.value = raw
                elif self.kind == "latin-1":
                    self.value = raw.decode().encode("latin-1")
                else:  # Python 3 pickles lone surrogates, such as those of a file name that is not UTF-8
                    self.value = raw.decode(errors="surrogatepass" if self.kind == "text" else "strict")
            except UnicodeError:
                if self.kind != "python 2":
                    raise reader.damaged(f"has a string at byte {self.offset} that cannot be decoded") from None
                self.value = raw.decode("latin-1")
        return self.value


class Attributes(dict[Any, Any]):
    """An object that is nothing but its attributes."""

    __slots__ = ()


class Unpickler:
    """Reads pickles from `cursor`, one per `load`. `known` maps "module.name" to what stands in for it."""

    def __init__(
        self,
        cursor: Cursor,
        known: Mapping[str, object],
        max_steps: int,
        persistent_load: "Callable[[Any, Unpickler], object] | None" = None,
        budget: Budget | None = None,
    ) -> None:
        self.cursor = cursor
        self.budget = budget or budget_of(cursor.file)
        self.name = cursor.file.name
        self._known = known
        self._persistent_load = persistent_load
        self._max_steps = max_steps
        self._steps = 0
        self._paid_steps = 0
        self._stack: list[Any] = []
        self._marked: list[list[Any]] = []
        self._memo: dict[int, Any] = {}

    def load(self) -> Any:
        self._stack = []
        self._marked = []
        self._memo = {}
        take = self.cursor.take
        next_look = 0
        try:
            while (code := take(1, _PART)) != op.STOP:
                self._steps += 1
                if self._steps > next_look:
                    self._pay()
                    next_look = min(self._steps + _STEPS_AT_ONCE, self._max_steps)
                if code not in _OPCODES:
                    raise self.damaged(f"has the unsupported opcode {code!r} at byte {self.cursor.position - 1}")
                width, run = _OPCODES[code]
                run(self, int.from_bytes(take(width, _PART), "little") if width else 0)
        except MemoryError:  # Python needs memory even to leave this block
            self._stack.clear()
            self._marked.clear()
            self._memo.clear()
            raise
        except IndexError:
            raise self.damaged(f"takes from an empty stack before byte {self.cursor.position}") from None
        if len(self._stack) != 1 or self._marked:
            raise self.damaged(f"stops at byte {self.cursor.position} without exactly one result")
        self._pay()
        return self._stack.pop()

    def _pay(self) -> None:
        if self._steps > self._max_steps:
            raise LimitError(f"{self.name} has a pickle of more than {self._max_steps} steps, its limit")
        self.budget.spend(steps=self._steps - self._paid_steps)
        self._paid_steps = self._steps

    def pay_for_values(self, count: int) -> None:
        """For the values of the whole tree, which are more than its steps if it shares containers."""
        self.budget.spend(steps=max(0, count - self._steps))

    def damaged(self, problem: str) -> FormatError:
        return FormatError(f"{self.name} is damaged: its pickle {problem}")

    def spend(self, steps: int) -> None:
        """Count work that is not bounded by the bytes read: the memo lets a large argument be passed many times."""
        self._steps += steps

    def fill(self, mapping: object, items: list[Any]) -> None:
        """Add alternating keys and values."""
        if type(mapping) is Unreadable:
            return
        if not isinstance(mapping, dict) or len(items) % 2:
            raise self.damaged(f"sets items that have no dict before byte {self.cursor.position}")
        for key, value in zip(items[::2], items[1::2], strict=True):
            key = key if type(key) is str and len(key) <= MAX_KEY_LENGTH else self._key(key)
            if key in mapping:  # as a path and its string would be
                key = Unreadable("a dict key that would load as another key of the same dict")
            mapping[key] = value

    def _key(self, key: Any, in_tuple: bool = False) -> object:
        """Only flat keys: hashing nested tuples can overflow the C stack, or take forever if they share parts."""
        if type(key) is tuple and not in_tuple and len(key) <= _MAX_KEY_ITEMS:
            items = tuple(self._key(item, in_tuple=True) for item in key)
            return next((item for item in items if type(item) is Unreadable), items)
        if type(key) in (Run, Constant):
            key = key.plain(self)
            key = key.item() if hasattr(key, "item") else key  # a NumPy scalar
        if isinstance(key, str | bytes) and len(key) > MAX_KEY_LENGTH:
            raise LimitError(f"{self.name} has a key of length {len(key)}; the limit is {MAX_KEY_LENGTH}")
        if key is None or type(key) in (str, bytes, bool, float) or (type(key) is int and key.bit_length() <= 64):
            return key
        if type(key) in (Global, Unreadable):
            return Unreadable(f"a dict key that is {key.plain(self).description}")
        return Unreadable("a dict key that is not a string, a 64-bit number or a short tuple of them")

    def _push(self, value: object) -> None:
        self._stack.append(value)

    def _pop(self, count: int) -> list[Any]:
        return [self._stack.pop() for _ in range(count)][::-1]

    def _mark(self, _: int) -> None:
        self._marked.append(self._stack)
        self._stack = []

    def _pop_marked(self) -> list[Any]:
        items, self._stack = self._stack, self._marked.pop()
        return items

    def _protocol(self, version: int) -> None:
        if version > 5:
            raise FormatError(f"{self.name} has pickle protocol {version}; 0 to 5 can be read")

    def _put(self, index: int) -> None:
        self._memo[index] = self._stack[-1]

    def _get(self, index: int) -> None:
        if index not in self._memo:
            raise self.damaged(f"refers to the missing object {index} before byte {self.cursor.position}")
        self._stack.append(self._memo[index])

    def _line(self) -> str:
        return self._parsed_line(lambda line: line.decode("utf-8", "replace"))

    def _parsed_line(self, parse: Callable[[bytes], _T]) -> _T:
        """Protocol 0 has everything as lines of text, and later ones a few things."""
        start = self.cursor.position
        parts = []
        while (length := (ahead := self.cursor.peek(_SHORT_BYTES)).find(b"\n")) < 0:
            if not ahead:
                raise self.damaged(f"has an unfinished line at byte {start}; the file may be truncated")
            parts.append(self.cursor.take(len(ahead), _PART))
        line = b"".join([*parts, self.cursor.take(length + 1, _PART)[:-1]])
        try:
            return parse(line)
        except ValueError:
            raise self.damaged(f"has {line[:60]!r} at byte {start}, where a number or a string belongs") from None

    def _python_2_line(self, _: int) -> None:
        offset = self.cursor.position
        stored = self._parsed_line(_unquoted)
        self._push(stored.decode() if stored.isascii() else Run(offset, len(stored), "python 2", stored, escaped=True))

    def _long(self, nbytes: int) -> None:
        if nbytes > MAX_INT_BYTES:
            raise LimitError(f"{self.name} has an integer of {nbytes} bytes; the limit is {MAX_INT_BYTES}")
        self._push(int.from_bytes(self.cursor.take(nbytes, _PART), "little", signed=True))

    def _run(self, nbytes: int, kind: Literal["bytes", "text", "python 2"]) -> None:
        if nbytes > _SHORT_BYTES:
            self._push(Run(self.cursor.skip(nbytes, f"a payload of {nbytes} bytes"), nbytes, kind))
            return
        offset = self.cursor.position
        stored = self.cursor.take(nbytes, _PART)
        if kind != "bytes" and stored.isascii():
            self._push(stored.decode())
        else:
            run = Run(offset, nbytes, kind, stored)
            self._push(run.plain(self) if kind == "text" else run)

    def _extend(self, items: list[Any]) -> None:
        if type(self._stack[-1]) is Unreadable:
            return
        if not isinstance(self._stack[-1], list):
            raise self.damaged(f"appends items that have no list before byte {self.cursor.position}")
        self._stack[-1].extend(items)

    def _set_items(self, items: list[Any]) -> None:
        self.fill(self._stack[-1], items)

    def _dict(self, _: int) -> None:
        mapping: dict[Any, Any] = {}
        self.fill(mapping, self._pop_marked())
        self._push(mapping)

    def _instance(self, cls: object) -> None:
        """Of one of Python 2's old classes. Without `cls`, that is the first of the marked items."""
        args = self._pop_marked()
        self._push(self.call(cls or args.pop(0), tuple(args)))

    def _new_with_keywords(self, _: int) -> None:
        cls, args, keywords = self._pop(3)
        self._push(self.call(Global(cls.name) if keywords != {} and type(cls) is Global else cls, args))

    def _global(self, module: object, name: object) -> object:
        if type(module) is not str or type(name) is not str:
            raise self.damaged(f"has a global without a name before byte {self.cursor.position}")
        path = f"{_PYTHON_2_MODULES.get(module, module)[:_SHORT_BYTES]}.{name[:_SHORT_BYTES]}"
        return self._known[path] if path in self._known else Global(path)

    def call(self, function: object, args: object) -> object:
        if type(function) is Unreadable:
            return function
        if not isinstance(function, Global) or type(args) is not tuple:
            raise self.damaged(f"has a call without a function or arguments before byte {self.cursor.position}")
        self.spend(len(args) + sum(len(each) for each in args if isinstance(each, _CONTAINERS)))
        result = function.call(args, self) if function.call else NotImplemented
        return made_by(function.name) if result is NotImplemented else result

    def _build(self, _: int) -> None:
        state = self._stack.pop()
        target = self._stack[-1]
        if type(target) is OrderedDict and type(state) is dict:
            vars(target)["_metadata"] = state.get("_metadata")
        elif type(target) is Attributes and type(state) is dict:
            self.spend(len(state))
            target.update(state)
        elif not (isinstance(target, StandIn) and target.set_state(state, self)):
            raise FormatError(
                f"{self.name} has an object whose state cannot be read, before byte {self.cursor.position}"
            )

    def _persistent(self, identity: object) -> None:
        if self._persistent_load is None:
            raise FormatError(f"{self.name} is a pickle that refers to data outside itself; load the whole archive")
        self._push(self._persistent_load(identity, self))


def _integer(line: bytes) -> int:
    return line == b"01" if line in (b"00", b"01") else int(line.removesuffix(b"L"))


def _unescaped(line: bytes) -> str:
    return line.decode("raw-unicode-escape")


def _unquoted(line: bytes) -> bytes:
    """The `repr` of one of Python 2's strings. Other escapes than it writes would make the codec warn."""
    if not (_PYTHON_2_STRING.fullmatch(line[:-1]) and line[0] == line[-1]):
        raise ValueError
    return codecs.decode(line[1:-1], "unicode-escape").encode("latin-1")


# By opcode: the width of the unsigned number that follows it, and what to do with that.
_OPCODES: dict[bytes, tuple[int, Callable[[Unpickler, int], object]]] = {
    op.PROTO: (1, Unpickler._protocol),
    op.FRAME: (8, lambda u, n: None),  # only a hint for buffering
    op.MARK: (0, Unpickler._mark),
    op.POP: (0, lambda u, n: u._stack.pop() if u._stack else u._pop_marked()),
    op.POP_MARK: (0, lambda u, n: u._pop_marked()),
    op.BINPUT: (1, Unpickler._put),
    op.LONG_BINPUT: (4, Unpickler._put),
    op.MEMOIZE: (0, lambda u, n: u._put(len(u._memo))),
    op.BINGET: (1, Unpickler._get),
    op.LONG_BINGET: (4, Unpickler._get),
    op.NONE: (0, lambda u, n: u._push(None)),
    op.NEWTRUE: (0, lambda u, n: u._push(True)),
    op.NEWFALSE: (0, lambda u, n: u._push(False)),
    op.BININT1: (1, Unpickler._push),
    op.BININT2: (2, Unpickler._push),
    op.BININT: (0, lambda u, n: u._long(4)),
    op.LONG1: (1, Unpickler._long),
    op.LONG4: (4, Unpickler._long),
    op.BINFLOAT: (0, lambda u, n: u._push(struct.unpack(">d", u.cursor.take(8, _PART))[0])),
    op.SHORT_BINUNICODE: (1, lambda u, n: u._run(n, "text")),
    op.BINUNICODE: (4, lambda u, n: u._run(n, "text")),
    op.BINUNICODE8: (8, lambda u, n: u._run(n, "text")),
    op.SHORT_BINBYTES: (1, lambda u, n: u._run(n, "bytes")),
    op.BINBYTES: (4, lambda u, n: u._run(n, "bytes")),
    op.BINBYTES8: (8, lambda u, n: u._run(n, "bytes")),
    op.BYTEARRAY8: (8, lambda u, n: u._run(n, "bytes")),
    op.SHORT_BINSTRING: (1, lambda u, n: u._run(n, "python 2")),
    op.BINSTRING: (4, lambda u, n: u._run(n, "python 2")),
    op.EMPTY_TUPLE: (0, lambda u, n: u._push(())),
    op.TUPLE1: (0, lambda u, n: u._push((u._stack.pop(),))),
    op.TUPLE2: (0, lambda u, n: u._push(tuple(u._pop(2)))),
    op.TUPLE3: (0, lambda u, n: u._push(tuple(u._pop(3)))),
    op.TUPLE: (0, lambda u, n: u._push(tuple(u._pop_marked()))),
    op.EMPTY_LIST: (0, lambda u, n: u._push([])),
    op.APPEND: (0, lambda u, n: u._extend(u._pop(1))),
    op.APPENDS: (0, lambda u, n: u._extend(u._pop_marked())),
    op.EMPTY_SET: (0, lambda u, n: u._push([])),  # a set loads as a list, so nothing hashes its members
    op.ADDITEMS: (0, lambda u, n: u._extend(u._pop_marked())),
    op.FROZENSET: (0, lambda u, n: u._push(u._pop_marked())),
    op.EMPTY_DICT: (0, lambda u, n: u._push({})),
    op.SETITEM: (0, lambda u, n: u._set_items(u._pop(2))),
    op.SETITEMS: (0, lambda u, n: u._set_items(u._pop_marked())),
    op.GLOBAL: (0, lambda u, n: u._push(u._global(u._line(), u._line()))),
    op.STACK_GLOBAL: (0, lambda u, n: u._push(u._global(*u._pop(2)))),
    op.NEWOBJ_EX: (0, Unpickler._new_with_keywords),
    op.REDUCE: (0, lambda u, n: u._push(u.call(*u._pop(2)))),
    op.NEWOBJ: (0, lambda u, n: u._push(u.call(*u._pop(2)))),
    op.BUILD: (0, Unpickler._build),
    op.BINPERSID: (0, lambda u, n: u._persistent(u._stack.pop())),
    # Protocols 0 and 1.
    op.INT: (0, lambda u, n: u._push(u._parsed_line(_integer))),
    op.LONG: (0, lambda u, n: u._push(u._parsed_line(_integer))),
    op.FLOAT: (0, lambda u, n: u._push(u._parsed_line(float))),
    op.UNICODE: (0, lambda u, n: u._push(u._parsed_line(_unescaped))),
    op.STRING: (0, Unpickler._python_2_line),
    op.PUT: (0, lambda u, n: u._put(u._parsed_line(int))),
    op.GET: (0, lambda u, n: u._get(u._parsed_line(int))),
    op.LIST: (0, lambda u, n: u._push(u._pop_marked())),
    op.DICT: (0, Unpickler._dict),
    op.INST: (0, lambda u, n: u._instance(u._global(u._line(), u._line()))),
    op.OBJ: (0, lambda u, n: u._instance(None)),
    op.PERSID: (0, lambda u, n: u._persistent(u._line())),
}
