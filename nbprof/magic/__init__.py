"""The `%%modprof` cell magic."""

from __future__ import annotations

import inspect
import textwrap
from typing import TYPE_CHECKING, Any

from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, cell_magic, magics_class, no_var_expand

from nbprof.capture.backend.native import build
from nbprof.capture.tracebacks import PlainTracebacks
from nbprof.formats import journal_folder
from nbprof.magic.body import Body, awaits
from nbprof.magic.options import Options, asks_for_help, make_parser, parse
from nbprof.magic.words import usage_error

if TYPE_CHECKING:
    from nbprof.magic.job import Job


@magics_class
class ModprofMagics(Magics):
    shell: InteractiveShell

    @no_var_expand
    @cell_magic
    def modprof(self, line: str, cell: str) -> Any:
        """Profile the cell's PyTorch models, module by module.

        The cell runs once, as a plain cell does. Time and memory are shown as a tree, and the
        Profile is stored in `_modprof`, with the table in `_modprof.df`. After an error or an
        interrupt, it holds what was measured until then.
        """
        __tracebackhide__ = True
        if asks_for_help(line):
            print(inspect.getdoc(ModprofMagics.modprof))
            return None
        options, bodies = self._prepare(line, cell)
        if bodies[-1].awaits:
            raise usage_error("top-level await needs %%modprof on the first line of the cell.")
        if options.tune:
            from nbprof.magic.tune import tune_cell

            with PlainTracebacks(bodies[-1].place):
                tune_cell(bodies[-1], options, self.shell.user_ns)
            return None
        with PlainTracebacks(bodies[-1].place), self._job(options) as runs:
            for side, capture in runs:
                value = None  # The last run's value would stay in memory during this one.
                with capture:
                    value = bodies[side].run()
                runs.see_returned(value)
        return value

    async def modprof_async(self, line: str, cell: str) -> Any:
        """`modprof` for a cell with a top-level `await`."""
        __tracebackhide__ = True
        options, bodies = self._prepare(line, cell)
        if options.tune:
            raise usage_error("--tune cannot run a cell with a top-level await.")
        with PlainTracebacks(bodies[-1].place), self._job(options) as runs:
            for side, capture in runs:
                value = None
                with capture:
                    value = await bodies[side].run_async()
                runs.see_returned(value)
        return value

    def _job(self, options: Options) -> Job:
        from nbprof.magic.job import Job

        return Job(options, self.shell.user_ns)

    def _prepare(self, line: str, cell: str) -> tuple[Options, list[Body]]:
        """The options, and the code of each side. The cell is the last."""
        __tracebackhide__ = True
        options = parse(line, self.shell.user_ns)
        bodies = [Body(self.shell, cell)]
        if options.against:
            try:
                bodies.insert(0, Body(self.shell, options.against))
            except SyntaxError as error:
                raise usage_error(
                    f"--against {options.against} is not Python: {error.msg}."
                ) from None
            if bodies[0].awaits and not bodies[1].awaits:
                raise usage_error("--against can await only if the cell does too.")
        return options, bodies


ModprofMagics.modprof.__doc__ = f"{ModprofMagics.modprof.__doc__}\n" + textwrap.indent(
    make_parser().format_help(), " " * 8
)


class _Router:
    """An input transformer for the kinds of cell that IPython would not let a magic handle."""

    #: Keeps IPython from calling this on every key press, to see if the input is complete.
    has_side_effects = True

    def __init__(self, shell: InteractiveShell) -> None:
        self._shell = shell

    def __call__(self, lines: list[str]) -> list[str]:
        name, _, line = lines[0].rstrip().partition(" ") if lines else ("", "", "")
        if name != "%%modprof":
            return lines
        if asks_for_help(line):
            return [lines[0], "pass\n"]  # IPython refuses a cell magic without a body.
        cell = "".join(lines[1:])
        try:
            if not awaits(self._shell, cell):
                return lines
        except SyntaxError:
            # Nothing can run, and IPython reports the fault best from the bare body.
            return [f"# {lines[0]}", *textwrap.dedent(cell).splitlines(keepends=True)]
        # Magics are synchronous, so the cell itself has to await ours.
        magics = f"get_ipython().magics_manager.registry[{ModprofMagics.__name__!r}]"
        return [f"await {magics}.modprof_async({line!r}, {cell!r})\n"]


def register(shell: InteractiveShell) -> None:
    unregister(shell)
    shell.register_magics(ModprofMagics)
    shell.input_transformers_cleanup.append(_Router(shell))
    build.start()
    if journal_folder.has_news():
        from nbprof.formats.recovery import news  # It needs pandas, which is slow to load.

        if line := news():
            print(line)


def unregister(shell: InteractiveShell) -> None:
    # Routers are told by module, since reloading the extension may have made a new class.
    transformers = shell.input_transformers_cleanup
    transformers[:] = [step for step in transformers if type(step).__module__ != __name__]
    if manager := shell.magics_manager:
        manager.magics["cell"].pop("modprof", None)
        manager.registry.pop(ModprofMagics.__name__, None)
