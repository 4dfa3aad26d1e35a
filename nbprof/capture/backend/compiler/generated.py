"""Reads the Python that Inductor generates to launch a graph's kernels, and times its launches."""

from __future__ import annotations

import ast
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType

_SOURCE_NODES = re.compile(r"\s*# .*Source Nodes: \[(.*?)\]")
_SIGNATURE = re.compile(r"(?:void\s+kernel|@triton\.jit\s+def \w+)\(([^)]*)\)")
_OPERATOR = re.compile(r"(?:extern_kernels|torch\.ops|aten)\..*|\w+\.\w+[a-z]_")
_ALLOCATOR = re.compile(r"empty|alloc")
_STAMPS = "stands for the object that takes the stamps"


class UnreadableError(Exception):
    """Compiled code that cannot be opened. The message says why, as a clause."""


@dataclass(frozen=True)
class Launch:
    """A call of one kernel or operator. Buffers are numbered, with the graph's inputs first."""

    name: str
    #: Whether Inductor wrote the kernel, rather than calling one of torch's.
    is_generated: bool
    reads: frozenset[int]
    writes: frozenset[int]
    #: The graph nodes that the comment above it names.
    sources: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Program:
    """The launches of one graph in order, and the buffer of each result that has one."""

    inputs: tuple[str, ...]
    launches: tuple[Launch, ...]
    results: tuple[int | None, ...]
    #: The inputs that are sizes, not tensors.
    sizes: frozenset[int]


def read(source: str, file: str, stamps: object) -> tuple[Program, CodeType]:
    """The program in a generated file, and code that can stand in for its function `call`.

    That code runs `stamps.take()` before the first launch's buffers are made, and after each launch
    once its inputs are released.
    """
    module = ast.parse(source)
    members = (node.body if isinstance(node, ast.ClassDef) else [node] for node in module.body)
    functions = (node for body in members for node in body if isinstance(node, ast.FunctionDef))
    call = next((function for function in functions if function.name == "call"), None)
    if call is None or "self.partitions[" in source:
        raise UnreadableError("Inductor's generated code has a form that nbprof does not know")
    reader = _Reader(source.split("\n"), dict(_kernels(module)))
    call.body = reader.block(call.body)
    holder = compile(ast.Module([call], []), file, "exec", dont_inherit=True)
    code = next(constant for constant in holder.co_consts if isinstance(constant, CodeType))
    constants = tuple(stamps if constant == _STAMPS else constant for constant in code.co_consts)
    return reader.program(), code.replace(co_consts=constants)


def _kernels(module: ast.Module) -> Iterator[tuple[str, list[str]]]:
    """The name of each kernel that the file defines, and those of its parameters."""
    for node in module.body:
        match node:
            case ast.Assign([ast.Name(name)], ast.Call(function, arguments)) if _dotted(
                function
            ).startswith("async_compile."):
                text = "".join(str(a.value) for a in arguments if isinstance(a, ast.Constant))
                signature = _SIGNATURE.search(text)
                yield (
                    name,
                    re.findall(r"(\w+)\s*(?::[^,]*)?,", f"{signature[1]}," if signature else ""),
                )


def _dotted(node: ast.expr) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def _stamp(beside: ast.stmt) -> ast.stmt:
    take = ast.Attribute(ast.Constant(_STAMPS), "take", ast.Load())
    return ast.fix_missing_locations(ast.copy_location(ast.Expr(ast.Call(take, [], [])), beside))


class _Reader:
    """Follows the buffers through `call`, one statement after another."""

    def __init__(self, lines: list[str], kernels: dict[str, list[str]]) -> None:
        self._lines, self._kernels = lines, kernels
        self._inputs: list[str] = []
        self._launches: list[Launch] = []
        self._results: list[int | None] = []
        self._sizes: set[int] = set()
        self._buffers: dict[str, int] = {}
        self._numbers = itertools.count()
        self._filled: set[int] = set()
        #: The buffer whose memory each took over, and whose values it has if it is used in place.
        self._before: dict[int, int] = {}
        self._stamped = 0
        self._line = 0

    def program(self) -> Program:
        return Program(
            tuple(self._inputs), tuple(self._launches), tuple(self._results), frozenset(self._sizes)
        )

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        """Read the statements, and return them with stamps between."""
        stamped: list[ast.stmt] = []
        for statement in statements:
            if isinstance(statement, ast.With):
                statement.body = self.block(statement.body)
            elif not isinstance(statement, ast.Delete):
                ended = len(self._launches)
                works = self._read(statement)
                if self._stamped <= ended and (works or self._stamped):
                    stamped.append(_stamp(statement))
                    self._stamped += 1
            stamped.append(statement)
        return stamped

    def _mentioned(self, *nodes: ast.AST) -> list[int]:
        names = (n.id for node in nodes for n in ast.walk(node) if isinstance(n, ast.Name))
        return [self._buffers[name] for name in names if name in self._buffers]

    def _buffer(self, node: ast.expr) -> int | None:
        """The buffer that the expression is, or is a view or a part of."""
        match node:
            case ast.Name(name):
                return self._buffers.get(name)
            case ast.Subscript(whole) | ast.Call(ast.Name(), [whole, *_]):
                return self._buffer(whole)
            case ast.Call(ast.Attribute(whole, "item")):
                return self._buffer(whole)
        return None

    def _new(self, name: str) -> int:
        self._buffers[name] = number = next(self._numbers)
        return number

    def _read(self, statement: ast.stmt) -> bool:
        """Return whether the statement launches something or makes a buffer for that."""
        above = self._lines[self._line : statement.lineno - 1]
        match statement:
            case ast.Assign([ast.Tuple(names)], ast.Name("args")):
                self._inputs = list(map(_dotted, names))
                self._filled.update(map(self._new, self._inputs))
            case ast.Return(ast.Tuple(values)):
                self._results = list(map(self._buffer, values))
            case ast.Expr(ast.Call() as call) if self._is_launch(call):
                self._launch(call, None, above)
                self._line = statement.lineno
                return True
            case ast.Assign([ast.Name(name)], ast.Call() as call) if self._is_launch(call):
                self._launch(call, name, above)
                self._line = statement.lineno
                return True
            case ast.Assign([ast.Name(name)], value):
                return self._assign(name, value, self._lines[statement.lineno - 1])
            case ast.If() | ast.While() if buffers := frozenset(self._mentioned(statement)):
                # A branch or a loop of the graph's own is timed whole.
                if any(not isinstance(inner, ast.Raise) for inner in statement.body):
                    self._launches.append(Launch("control flow", True, buffers, buffers))
                    self._filled.update(buffers)
                    return True
        return False

    def _assign(self, name: str, value: ast.expr, line: str) -> bool:
        if isinstance(value, ast.Call) and _ALLOCATOR.search(_dotted(value.func)):
            self._new(name)
            return True
        if (old := self._buffer(value)) is None:
            if name.startswith("buf"):
                self._new(name)
        elif re.fullmatch(r"[su]\d+", name):
            self._sizes.add(old)
        elif line.endswith("# reuse"):
            new = self._new(name)
            if old in self._filled:
                self._before[new] = old
        else:
            self._buffers[name] = old
        return False

    def _is_launch(self, call: ast.Call) -> bool:
        name = _dotted(call.func)
        return name.removesuffix(".run") in self._kernels or bool(_OPERATOR.fullmatch(name))

    def _launch(self, call: ast.Call, result: str | None, above: list[str]) -> None:
        name = _dotted(call.func).removesuffix(".run")
        reads, writes = [], []
        if name in self._kernels:
            # A kernel with no signature to go by may read and write all that it is given.
            parameters = itertools.chain(self._kernels[name], itertools.repeat(""))
            for parameter, argument in zip(parameters, call.args, strict=False):
                if (buffer := self._buffer(argument)) is not None:
                    reads += [] if parameter.startswith("out_ptr") else [buffer]
                    writes += [] if parameter.startswith("in_ptr") else [buffer]
        else:
            outputs = [keyword for keyword in call.keywords if keyword.arg == "out"]
            reads = self._mentioned(call.func, *call.args, *set(call.keywords) - set(outputs))
            writes = self._mentioned(*outputs) + ([self._new(result)] if result else [])
            writes = writes or reads[:1]
        reads = [b if b in self._filled else self._before.get(b, b) for b in reads]
        reads = [buffer for buffer in reads if buffer in self._filled]
        self._filled.update(writes)
        comment = next(filter(None, map(_SOURCE_NODES.match, reversed(above))), None)
        sources = tuple(filter(None, comment[1].split(", "))) if comment else ()
        self._launches.append(
            Launch(name, name in self._kernels, frozenset(reads), frozenset(writes), sources)
        )
