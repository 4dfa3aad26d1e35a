"""`%%modprof --tune`: trials of the cell, and what becomes of their result."""

from __future__ import annotations

from typing import Any

from nbprof.errors import ProfileError
from nbprof.magic.body import Body
from nbprof.magic.job import reporting
from nbprof.magic.options import Options
from nbprof.magic.output import Output
from nbprof.magic.words import usage_error
from nbprof.status_line import StatusLine
from nbprof.tuning.reach import named_in
from nbprof.tuning.result import Tuning
from nbprof.tuning.search import Search


def tune_cell(body: Body, options: Options, namespace: dict[str, Any]) -> None:
    """Store and show the result, or the finished trials after an error or an interrupt."""
    __tracebackhide__ = True
    output = Output(options.output, namespace)
    roots = [value for code in body.codes for value in named_in(code, namespace)]
    settings = options.goal, options.seconds, options.tolerance
    try:
        search = Search(body.run, options.models, *settings, namespace=namespace, roots=roots)
        result = search.run(None if options.quiet else StatusLine())
    except ProfileError as error:
        raise usage_error(error) from None
    except BaseException as error:
        if kept := vars(error).get("nbprof_result"):
            _deliver(kept, options, output)
        raise
    _deliver(result, options, output)


def _deliver(result: Tuning, options: Options, output: Output) -> None:
    name = output.store(result)
    if options.csv:
        with reporting("write the CSV"):
            result.to_csv(options.csv, verbatim=options.verbatim)
    if not options.quiet:
        with reporting(f"show the trials, which are in {name}"):
            result.show(verbatim=options.verbatim)
