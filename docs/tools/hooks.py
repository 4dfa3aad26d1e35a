"""MkDocs hooks that add what lives outside docs/: the README, the notebooks and the code's help."""

import re
from collections.abc import Iterator
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

from nbprof.cli import parsers
from nbprof.model import schema

REPOSITORY = Path(__file__).parents[2]


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for page, source in (("index.md", "README.md"), ("CHANGELOG.md", "CHANGELOG.md")):
        text = (REPOSITORY / source).read_text("utf-8").replace("](docs/", "](")
        files.append(File.generated(config, page, content=text))
    for notebook in sorted(REPOSITORY.glob("notebooks/*.ipynb")):
        uri = f"notebooks/{notebook.name}"
        files.append(File.generated(config, uri, abs_src_path=str(notebook)))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    # In the repository these are beside docs/, and in the site they are inside it.
    markdown = markdown.replace("../notebooks/", "notebooks/").replace("../README.md", "index.md")
    return re.sub(
        r"<!-- generated: (\w+) -->", lambda mark: "\n".join(GENERATED[mark[1]]()), markdown
    )


def columns() -> Iterator[str]:
    """A section for each frame, with a table of its columns."""
    for name, frame in schema.FRAMES.items():
        yield from (f"## `p.{name}`", "", frame.help, "", "| Column | Meaning |", "|---|---|")
        meanings: dict[str, list[str]] = {}
        for column in frame.columns:
            meaning = frame.meanings.get(column) or schema.COLUMNS[column].help
            if not meaning:
                raise ValueError(f"The column {column} of {name} has no help in schema.py.")
            meanings.setdefault(meaning, []).append(f"`{column}`")
        yield from (f"| {', '.join(names)} | {meaning} |" for meaning, names in meanings.items())
        yield ""


def commands() -> Iterator[str]:
    """A section for each command, with what its `--help` prints."""
    for parser in (
        parsers.run_parser(),
        parsers.show_parser(),
        parsers.forecast_parser(),
        parsers.compare_parser(),
        parsers.check_parser(),
    ):
        yield from (f"## `{parser.prog}`", "", "```text", parser.format_help() + "```", "")


GENERATED = {"columns": columns, "commands": commands}
