import io
import sys

from nbprof import status_line
from nbprof.status_line import StatusLine


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_terminal_has_one_line_rewritten(monkeypatch):
    monkeypatch.setattr(sys, "stderr", Terminal())
    line = StatusLine()
    line.show("first")
    line.close("end")
    assert sys.stderr.getvalue() == "\rfirst\rend  \n"


def test_a_log_gets_a_few_whole_lines_and_no_carriage_return(monkeypatch, capsys):
    line = StatusLine()
    for second in range(61):
        monkeypatch.setattr(status_line.time, "monotonic", lambda now=second: now)
        line.show(f"{second} s in a\rb")
    line.close("done")
    assert capsys.readouterr().err == "0 s in a\\rb\n30 s in a\\rb\n60 s in a\\rb\ndone\n"
