"""What a function's bytecode does with the objects that it can name.

In `lambda y: y * self.scale`, only `self.scale` is used, and not `self`. The analysis follows attributes, items, calls,
loops and local names. Any other instruction uses all that is on the stack, so bytecode from a newer Python costs
precision and never soundness. It needs no source file.
"""

from __future__ import annotations

import dis
import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType
from typing import Any


@dataclass(eq=False)
class Variable:
    """A parameter, a local name, or a name of an enclosing function."""

    name: str


@dataclass(eq=False)
class Global:
    name: str


@dataclass(eq=False)
class Constant:
    value: object


@dataclass(eq=False)
class Import:
    name: str
    level: int
    # Whether it gives the module that it names, as with `from`, and not that module's top package.
    is_exact: bool


@dataclass(eq=False)
class Attribute:
    owner: Expression
    name: str


@dataclass(eq=False)
class Item:
    owner: Expression
    index: Expression


@dataclass(eq=False)
class Each:
    """The variable of a loop over `owner`."""

    owner: Expression


@dataclass(eq=False)
class Call:
    function: Expression
    arguments: list[Expression]
    # The names of the last arguments.
    keywords: tuple[str, ...]


# None is a value that was computed from others, all of which count as used.
Expression = Variable | Global | Constant | Import | Attribute | Item | Each | Call | None

# The parameter through which a comprehension gets the first thing that it loops over.
LOOPED_OVER = ".0"
SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


@dataclass(eq=False)
class Uses:
    # Anything may be done with these.
    used: list[Expression] = field(default_factory=list)
    # Only their type and identity matter, as in `bias is None`.
    compared: list[Expression] = field(default_factory=list)
    # These run, whatever becomes of their results.
    evaluated: list[Expression] = field(default_factory=list)
    returned: list[Expression] = field(default_factory=list)
    assigned: dict[str, list[Expression]] = field(default_factory=dict)
    # The names that a function inside it, or it itself, may assign with `nonlocal`.
    shared: set[str] = field(default_factory=set)
    nested: list[CodeType] = field(default_factory=list)
    # Its attribute names and strings: all that it can look up in a class or a module that it is handed.
    names: tuple[str, ...] = ()


# Stands where a call has no `self`.
_NULL = Constant(None)
_NO_EFFECT = {"CACHE", "COPY_FREE_VARS", "EXTENDED_ARG", "MAKE_CELL", "NOP", "NOT_TAKEN", "PRECALL", "RESUME"}
_LOADS = {"LOAD_DEREF", "LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_FAST_CHECK"}
_PAIRS = {
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": ("LOAD_FAST", "LOAD_FAST"),
    "LOAD_FAST_LOAD_FAST": ("LOAD_FAST", "LOAD_FAST"),
    "STORE_FAST_LOAD_FAST": ("STORE_FAST", "LOAD_FAST"),
    "STORE_FAST_STORE_FAST": ("STORE_FAST", "STORE_FAST"),
}
# How many operands each of these takes to compute one value.
_OPERANDS = {"BINARY_OP": 2, "COMPARE_OP": 2, "CONTAINS_OP": 2, "UNARY_INVERT": 1, "UNARY_NEGATIVE": 1, "UNARY_NOT": 1}
_BUILDS = {"BUILD_LIST", "BUILD_SLICE", "BUILD_TUPLE"}
# These reach variables that the code does not load.
_INTROSPECTIVE = {"eval", "exec", "locals", "vars", "f_locals"}


@lru_cache(maxsize=4096)
def uses_of(code: CodeType) -> Uses:
    reader = _Reader(code)
    steps = [step for step in dis.get_instructions(code) if step.opname not in _NO_EFFECT or step.is_jump_target]
    for position, step in enumerate(steps):
        following = (each for each in steps[position + 1 : position + 3] if each.opname not in _NO_EFFECT)
        reader.take(step, next(following, step))
    uses = reader.uses
    uses.nested = [each for each in code.co_consts if isinstance(each, CodeType)]
    uses.shared.update(*(uses_of(each).shared for each in uses.nested))
    uses.names = tuple(dict.fromkeys([*code.co_names, *_strings(code.co_consts)]))
    if "super" in code.co_names:
        uses.used += map(Variable, (*code.co_varnames[: min(1, code.co_argcount)], "__class__"))
    if _INTROSPECTIVE.intersection(code.co_names):
        uses.used += map(Variable, (*code.co_varnames, *code.co_freevars))
    return uses


def _strings(constants: Any) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, str):
            yield from constant.split(".")
        elif isinstance(constant, tuple | frozenset):
            yield from _strings(constant)


class _Reader:
    """Runs bytecode on expressions, in a straight line. The stack starts afresh wherever paths part or meet."""

    def __init__(self, code: CodeType) -> None:
        self.uses = Uses()
        self._code = code
        self._stack: list[Expression] = []
        # An inlined comprehension may borrow a cell's name for a plain variable.
        borrowed = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_FAST_AND_CLEAR"}
        self._cells = {*code.co_cellvars, *code.co_freevars} - borrowed
        self._keywords: tuple[str, ...] = ()

    def _pop(self, count: int) -> list[Expression]:
        return [self._stack.pop() if self._stack else None for _ in range(count)][::-1]

    def _compute(self, count: int) -> None:
        self.uses.used += self._pop(count)
        self._stack.append(None)

    def _flush(self) -> None:
        self.uses.used += self._pop(len(self._stack))

    def take(self, step: dis.Instruction, following: dis.Instruction) -> None:
        name, argument, number = step.opname, step.argval, step.arg or 0
        if name == "FOR_ITER":
            (owner,) = self._pop(1)
            self._flush()
            self._stack.append(each := Each(owner))
            self.uses.evaluated.append(each)
            return
        if step.is_jump_target:
            self._flush()
        if name in _PAIRS:
            for part, variable in zip(_PAIRS[name], argument, strict=True):
                self._take_variable(part, variable)
        elif name in _LOADS or name in ("STORE_FAST", "STORE_DEREF"):
            self._take_variable(name, argument)
        elif name == "GET_ITER":
            if following.opname == "CALL" and following.arg == 0:
                self.uses.assigned.setdefault(LOOPED_OVER, []).extend(self._pop(1))
                self._stack.append(None)
        elif name in ("CALL", "CALL_KW"):
            self._take_call(name, number)
        elif name not in _NO_EFFECT and not self._take_simple(step, number):
            self._take_unknown(step)

    def _take_variable(self, operation: str, name: str) -> None:
        if operation in _LOADS:
            # Newer Pythons load a cell in this way to make a closure, whose own code says what it does with it.
            self._stack.append(None if operation != "LOAD_DEREF" and name in self._cells else Variable(name))
            return
        self.uses.assigned.setdefault(name, []).extend(self._pop(1))
        if name in self._code.co_freevars:
            self.uses.shared.add(name)

    def _take_call(self, name: str, count: int) -> None:
        keywords, self._keywords = self._keywords, ()
        if name == "CALL_KW":
            (names,) = self._pop(1)
            keywords = getattr(names, "value", None)  # type: ignore[assignment]
        first, second, *arguments = self._pop(count + 2)
        if (first is _NULL) == (second is _NULL) or keywords is None:
            self.uses.used += first, second, *arguments
            self._stack.append(None)
            return
        self._stack.append(call := Call(second if first is _NULL else first, arguments, keywords))
        self.uses.evaluated.append(call)

    def _take_simple(self, step: dis.Instruction, number: int) -> bool:
        name, argument, stack, uses = step.opname, step.argval, self._stack, self.uses
        if name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            stack.append(Constant(argument))
        elif name in ("LOAD_CLOSURE", "LOAD_FAST_AND_CLEAR"):  # a variable's storage, and not its value
            stack.append(None)
        elif name == "PUSH_NULL":
            stack.append(_NULL)
        elif name == "KW_NAMES":
            self._keywords = self._code.co_consts[number]
        elif name == "LOAD_GLOBAL":
            stack += [_NULL, Global(argument)] if number & 1 else [Global(argument)]
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            uses.evaluated.append(attribute := Attribute(self._pop(1)[0], argument))
            stack += [_NULL, attribute] if dis.stack_effect(step.opcode, number) else [attribute]
        elif name == "BINARY_SUBSCR" or (name == "BINARY_OP" and step.argrepr == "[]"):
            stack.append(item := Item(*self._pop(2)))
            uses.evaluated.append(item)
        elif name == "IMPORT_NAME":
            level, names = (getattr(each, "value", None) for each in self._pop(2))
            stack.append(Import(argument, level or 0, bool(names)))
        elif name == "IMPORT_FROM":
            (module,) = self._pop(1)
            stack += [module, Attribute(module, argument)]
        elif name == "IS_OP":
            uses.compared += self._pop(2)
            stack.append(None)
        elif name.startswith("POP_JUMP") and name.endswith("_NONE"):
            uses.compared += self._pop(1)
            self._flush()
        elif name == "STORE_ATTR":
            value, owner = self._pop(2)
            uses.used.append(value)
            uses.evaluated.append(Call(Attribute(owner, "__setattr__"), [Constant(argument), None], ()))
        elif name == "STORE_SUBSCR":
            value, owner, index = self._pop(3)
            uses.evaluated.append(Call(Attribute(owner, "__setitem__"), [index, value], ()))
        elif name == "RETURN_VALUE":
            uses.returned += self._pop(1)
            self._flush()
        elif name == "RETURN_CONST":
            uses.returned.append(Constant(argument))
        elif name == "POP_TOP":
            self._pop(1)
        elif name == "COPY":
            items = self._pop(number)
            stack += [*items, items[0]]
        elif name == "SWAP":
            first, *between, last = self._pop(number)
            stack += [last, *between, first]
        elif name in _OPERANDS or name in _BUILDS:
            self._compute(_OPERANDS.get(name, number))
        else:
            return False
        return True

    def _take_unknown(self, step: dis.Instruction) -> None:
        self._flush()
        name, argument = step.opname, step.argval
        if step.opcode in dis.hasname and name.startswith("LOAD") and "ATTR" not in name:  # in a class's body
            self.uses.used.append(Global(argument))
        elif step.opcode in (*dis.haslocal, *dis.hasfree):
            for variable in argument if isinstance(argument, tuple) else [argument]:
                self.uses.used.append(Variable(variable))
                self.uses.assigned.setdefault(variable, []).append(None)
