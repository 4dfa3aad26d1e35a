"""Running the body of a cell magic as IPython runs a plain cell."""

from __future__ import annotations

import ast
import inspect
import io
import tokenize
import warnings
from types import CodeType, FrameType
from typing import Any

from IPython.core.interactiveshell import InteractiveShell


class Body:
    """A cell's body, compiled once so that compiling stays out of the profile."""

    def __init__(self, shell: InteractiveShell, cell: str) -> None:
        self._shell = shell
        source = _source(shell, cell)
        raw = f"%%modprof\n{cell}"
        filename = shell.compile.cache(source, shell.displayhook.prompt_count, raw_code=raw)
        nodes = shell.transform_ast(shell.compile.ast_parse(source, filename)).body
        first, last = (nodes[0].lineno, nodes[-1].lineno) if nodes else (1, 1)
        self._filename, self._line, self._last_line = filename, first, last
        shown = _split_off_shown(nodes, shell.ast_node_interactivity)
        self._silent = _ends_in_semicolon(source)

        def build(tree: Any, mode: str) -> CodeType:
            with shell.compile.extra_flags(_flags(shell)):
                code: CodeType = shell.compile(ast.fix_missing_locations(tree), filename, mode)
            return code

        # One statement at a time, as in a plain cell, where `from __future__` may come anywhere.
        if shell.ast_node_interactivity == "all":
            self.codes = [build(ast.Interactive([node]), "single") for node in nodes]
        else:
            self.codes = [build(ast.Module([node], []), "exec") for node in nodes]
        if shown:
            self.codes.append(build(ast.Expression(shown), "eval"))

    @property
    def awaits(self) -> bool:
        return any(map(_is_async, self.codes))

    def run(self) -> Any:
        """Run in the user's namespace, and return the value that the cell shows."""
        __tracebackhide__ = True
        value = None
        for code in self.codes:
            value = eval(code, self._shell.user_global_ns, self._shell.user_ns)
        self._line = self._last_line
        return None if self._silent else value

    async def run_async(self) -> Any:
        __tracebackhide__ = True
        value = None
        for code in self.codes:
            value = eval(code, self._shell.user_global_ns, self._shell.user_ns)
            if _is_async(code):
                value = await value
        self._line = self._last_line
        return None if self._silent else value

    def place(self) -> FrameType:
        """A frame for where the cell stands between runs: at its end, or at first at its start."""
        code = compile("\n" * (self._line - 1) + "here()", self._filename, "eval")
        frame: FrameType = eval(code, self._shell.user_global_ns, {"here": inspect.currentframe})
        return frame


def awaits(shell: InteractiveShell, cell: str) -> bool:
    """Whether the body has a top-level `await`. Raises SyntaxError if it does not compile."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        codes = [
            compile(ast.Module([node], []), "<cell>", "exec", _flags(shell), dont_inherit=True)
            for node in ast.parse(_source(shell, cell)).body
        ]
    return any(map(_is_async, codes))


def _flags(shell: InteractiveShell) -> int:
    return ast.PyCF_ALLOW_TOP_LEVEL_AWAIT if shell.autoawait else 0


def _is_async(code: CodeType) -> bool:
    return bool(code.co_flags & inspect.CO_COROUTINE)


def _source(shell: InteractiveShell, cell: str) -> str:
    """Plain Python, with each line at the number that it has in the cell."""
    lines = cell.splitlines(keepends=True)
    blank = next((number for number, line in enumerate(lines) if line.strip()), 0)
    python: str = shell.transform_cell("".join(lines[blank:]))
    return "# %%modprof\n" + "\n" * blank + python


def _ends_in_semicolon(source: str) -> bool:
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    code = [token.string for token in tokens if token.type != tokenize.COMMENT]
    return "".join(code).rstrip().endswith(";")


def _split_off_shown(nodes: list[ast.stmt], interactivity: str) -> ast.expr | None:
    last = nodes[-1] if nodes else None
    if isinstance(last, ast.Expr):
        nodes.pop()
        return last.value
    if interactivity != "last_expr_or_assign":
        return None
    target = getattr(last, "target", None)
    if isinstance(last, ast.Assign) and len(last.targets) == 1:
        target = last.targets[0]
    if isinstance(target, ast.Name) and getattr(last, "value", None):
        return ast.copy_location(ast.Name(target.id, ast.Load()), target)
    return None
