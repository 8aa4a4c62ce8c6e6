"""Runs the integer arithmetic of plans and draws in the graph as one op, with nothing to compile.

Planning a row and drawing its crop takes thousands of integer operations. As TensorFlow ops, they
would take seconds to trace and compile before the first batch. So the arithmetic is run once, for
a single row, on a `Backend` that only writes each operation on a tape. `native/replay.c` then
replays that tape for all rows.
"""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from jaxdata.host.runtime import kernels, tf
from jaxdata.plan.backend import NUMPY

Opcode = enum.IntEnum(
    "Opcode",
    "ADD SUBTRACT MULTIPLY AND OR XOR SHIFT XOR_SHIFT LESS AT_MOST EQUAL MAXIMUM DIVIDE "
    "DIVIDE_SIGNED SELECT PERMUTE CONSTANT ROW LOAD STORE",
    start=0,
)
_BOOL, _INT32, _UINT32 = _DTYPES = tuple(map(np.dtype, (bool, np.int32, np.uint32)))


class _Operation(NamedTuple):
    """One operation, as `replay.c` describes it. Its `operands` are places on the tape."""

    code: int
    operands: tuple[int, ...] = ()
    tensor: int = 0
    number: int = 0
    length: int = 0


@dataclasses.dataclass(frozen=True)
class Lookup:
    """A tensor of the graph that a tape looks values up in, from the entry `offset` on."""

    tensor: int
    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int = 0

    def __getitem__(self, place: int) -> "Lookup":
        offset = self.offset + place * math.prod(self.shape[1:])
        return Lookup(self.tensor, self.shape[1:], self.dtype, offset)

    def reshape(self, shape: tuple[int, ...]) -> "Lookup":
        return dataclasses.replace(self, shape=np.broadcast_to(0, self.shape).reshape(shape).shape)


def _both_ways(method: Callable[["Words", "Words"], "Words"]) -> tuple[Any, Any]:
    """Makes an operator and its reflected form. The other operand may be a number or a table."""
    return (
        lambda self, other: method(*self.tape.alike(self, other)),
        lambda self, other: method(*self.tape.alike(other, self)),
    )


def _plain(code: int) -> tuple[Any, Any]:
    return _both_ways(lambda a, b: a.tape.apply(code, a.dtype, a, b))


def _comparison(code: int) -> tuple[Any, Any]:
    return _both_ways(lambda a, b: a.tape.apply(code, _BOOL, a.in_order(), b.in_order()))


class Words:
    """An array of bool, int32 or uint32 whose entries are the results at `places` of a tape."""

    __array_ufunc__ = None  # NumPy's operators then leave the work to this class.

    def __init__(self, tape: "Tape", places: Any, dtype: Any) -> None:
        if np.dtype(dtype) not in _DTYPES:
            raise TypeError(f"A tape holds only bool, int32 and uint32, and not {dtype}.")
        self.tape, self.places, self.dtype = tape, np.asarray(places), np.dtype(dtype)
        self.shape = self.places.shape

    def __getitem__(self, index: Any) -> "Words":
        return Words(self.tape, self.places[index], self.dtype)

    def __bool__(self) -> NoReturn:
        raise TypeError("The value differs from row to row. Use xp.where.")

    def reshape(self, shape: tuple[int, ...]) -> "Words":
        return Words(self.tape, self.places.reshape(shape), self.dtype)

    def astype(self, dtype: Any) -> "Words":
        return self != 0 if dtype == _BOOL != self.dtype else Words(self.tape, self.places, dtype)

    def in_order(self) -> "Words":
        """Returns unsigned words that sort as these do, since the tape compares only those."""
        return self.astype(_UINT32) ^ 2**31 if self.dtype == _INT32 else self

    def __neg__(self) -> "Words":
        return 0 - self

    def __invert__(self) -> "Words":
        return self ^ (1 if self.dtype == _BOOL else -1)

    def __ne__(self, other: object) -> Any:
        return ~(self == other)

    __add__, __radd__ = _plain(Opcode.ADD)
    __sub__, __rsub__ = _plain(Opcode.SUBTRACT)
    __mul__, __rmul__ = _plain(Opcode.MULTIPLY)
    __and__, __rand__ = _plain(Opcode.AND)
    __or__, __ror__ = _plain(Opcode.OR)
    __xor__, __rxor__ = _plain(Opcode.XOR)
    __lt__, __gt__ = _comparison(Opcode.LESS)
    __le__, __ge__ = _comparison(Opcode.AT_MOST)
    __eq__, _ = _comparison(Opcode.EQUAL)
    __floordiv__, __rfloordiv__ = _both_ways(
        lambda a, b: a.tape.apply(
            Opcode.DIVIDE_SIGNED if a.dtype == _INT32 else Opcode.DIVIDE, a.dtype, a, b
        )
    )
    __mod__, __rmod__ = _both_ways(lambda a, b: a - a // b * b)


class Tape:
    """Records what is computed for one row.

    Attributes:
      xp: The backend that records. It has only the functions that integers need.
      row: int32 `[1]`, the number of the row. Its one entry stands for all rows.
    """

    def __init__(self) -> None:
        self._instructions: list[_Operation] = []
        self._places: dict[_Operation, int] = {}
        self._tensors: list[Any] = []
        self.row = Words(self, [self._record(_Operation(Opcode.ROW))], _INT32)
        self.xp = dataclasses.replace(
            NUMPY,
            asarray=lambda x: x if isinstance(x, Words | Lookup) else np.asarray(x),
            astype=lambda x, dtype: self.alike(x)[0].astype(dtype),
            concatenate=functools.partial(self._joined, np.concatenate),
            maximum=self._maximum,
            minimum=lambda a, b: self._where(self.alike(a, b)[0] < b, a, b),
            permute=lambda *x, rounds: self.apply(
                Opcode.PERMUTE, _UINT32, *self.alike(*x), number=rounds
            ),
            reshape=lambda x, shape: x.reshape(shape),
            right_shift=self._right_shift,
            stack=functools.partial(self._joined, np.stack),
            take=self._take,
            where=self._where,
        )

    def table(self, tensor: Any) -> Lookup:
        """Makes a tensor of the graph available to the arithmetic."""
        self._tensors.append(tensor)
        dtype = np.dtype(tensor.dtype.as_numpy_dtype)
        return Lookup(len(self._tensors) - 1, tuple(tensor.shape), dtype)

    def replay(self, results: Any, rows: tuple[int, ...]) -> Any:
        """Computes a structure of `Words` for all rows, which are numbered in the shape `rows`.

        Each result starts with one axis of size 1 for each axis of `rows`, and its tensor has
        `rows` in their place.
        """
        flat = tf.nest.flatten(results)
        for tensor, words in enumerate(flat, len(self._tensors)):
            for entry, place in enumerate(words.places.ravel().tolist()):
                self._record(_Operation(Opcode.STORE, (place,), tensor, entry, words.places.size))
        tape = _assembled(self._instructions)
        sizes = [math.prod(rows), int(tape[:, 1].max()) + 1, *(x.places.size for x in flat)]
        made = kernels.jaxdata_replay(tape, sizes, self._tensors, [x.dtype for x in flat])
        shapes = (rows + words.shape[len(rows) :] for words in flat)
        return tf.nest.pack_sequence_as(results, list(map(tf.reshape, made, shapes)))

    def alike(self, *values: Any) -> list[Words]:
        """Turns numbers, arrays and tables into `Words` of the one dtype that they must share."""
        dtypes = {x.dtype for x in values if isinstance(x, Words | Lookup)}
        dtypes = dtypes or {np.asarray(x).dtype for x in values} & {_BOOL, _UINT32} or {_INT32}
        if len(dtypes) > 1:
            raise TypeError(f"The operands differ in their dtype: {dtypes}.")
        return [self._words(value, *dtypes) for value in values]

    def apply(self, code: int, dtype: np.dtype, *operands: Words, **numbers: int) -> Words:
        """Records an instruction for each entry of the operands, which broadcast."""
        entries = np.broadcast(*(x.places for x in operands))
        places = [self._record(_Operation(code, tuple(map(int, x)), **numbers)) for x in entries]
        return Words(self, np.array(places).reshape(entries.shape), dtype)

    def _record(self, step: _Operation) -> int:
        """Returns the place of an instruction, which is added unless the tape has it already."""
        if step.code == Opcode.XOR:  # Hashing is most of the work, and is full of `x ^ (x >> n)`.
            last = self._instructions[step.operands[1]]
            if last.code == Opcode.SHIFT and last.operands == step.operands[:1]:
                step = last._replace(code=Opcode.XOR_SHIFT)
        if (place := self._places.setdefault(step, len(self._places))) == len(self._instructions):
            self._instructions.append(step)
        return place

    def _words(self, value: Any, dtype: np.dtype) -> Words:
        if isinstance(value, Words):
            return value
        if isinstance(value, Lookup):
            return self._take(value.reshape((1, *value.shape)), self._words(0, _INT32))
        numbers = np.asarray(value).astype(np.int64, casting="same_kind") & 0xFFFFFFFF
        places = [self._record(_Operation(Opcode.CONSTANT, number=int(n))) for n in numbers.flat]
        return Words(self, np.array(places).reshape(numbers.shape), dtype)

    def _where(self, condition: Any, a: Any, b: Any) -> Words:
        a, b = self.alike(a, b)
        return self.apply(Opcode.SELECT, a.dtype, self.xp.astype(condition, _BOOL), a, b)

    def _maximum(self, a: Any, b: Any) -> Words:
        a, b = self.alike(a, b)
        if a.dtype == _INT32:
            return self._where(a < b, b, a)
        return self.apply(Opcode.MAXIMUM, a.dtype, a, b)

    def _right_shift(self, value: Any, bits: int) -> Words:
        (x,) = self.alike(value)
        return (
            x // 2**bits if x.dtype == _INT32 else self.apply(Opcode.SHIFT, x.dtype, x, number=bits)
        )

    def _joined(self, join: Callable[..., np.ndarray], arrays: Sequence[Any], axis: int) -> Words:
        parts = self.alike(*arrays)
        return Words(self, join([x.places for x in parts], axis=axis), parts[0].dtype)

    def _take(self, table: Any, at: Any) -> Words:
        """Looks up entries along the first axis. An index that is out of range is clipped."""
        if isinstance(table, Words):
            return table[at]  # Only a constant can choose among the results of instructions.
        if not isinstance(table, Lookup):
            table = self.table(tf.constant(table))
        width = math.prod(table.shape[1:])
        (at,) = self.alike(at)
        at = at * width if width > 1 else at
        where = {"tensor": table.tensor, "length": (table.shape[0] - 1) * width + 1}
        entries = [
            self.apply(Opcode.LOAD, table.dtype, at, number=table.offset + entry, **where)
            for entry in range(width)
        ]
        return self._joined(np.stack, entries, -1).reshape(at.shape + table.shape[1:])


def _assembled(instructions: list[_Operation]) -> np.ndarray:
    """Leaves out what no result needs, and gives the rest as few registers as will do.

    It walks the tape backwards, so a register is taken at the last use of a value, and is free
    again above the instruction that writes it. Constants keep theirs. Register 0 is never read.
    """
    registers: dict[int, int] = {}
    free: list[int] = []
    count, tape = 1, []
    for place, step in reversed(list(enumerate(instructions))):
        if step.code != Opcode.STORE and place not in registers:
            continue
        for operand in step.operands:
            if operand in registers:
                continue
            if free and instructions[operand].code != Opcode.CONSTANT:
                registers[operand] = free.pop()
            else:
                registers[operand], count = count, count + 1
        to = registers.get(place, 0)
        if step.code not in (Opcode.STORE, Opcode.CONSTANT):
            free.append(to)
        reads = [registers[operand] for operand in step.operands] + [0] * 4
        tape.append((step.code, to, *reads[:4], *step[2:]))
    return np.array(tape[::-1], np.uint32)
