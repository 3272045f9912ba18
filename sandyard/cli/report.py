"""Implements `sandyard report`, which summarises the results of a batch."""

import codecs
import os
import sys
from pathlib import Path
from typing import Annotated, BinaryIO

import typer

from sandyard import ConfigError
from sandyard.cli.messages import reporting_failures, say, show


def report(
    results: Annotated[
        str, typer.Argument(metavar="RESULTS.jsonl", help="The results file of a batch, or - for stdin.")
    ],
    ks: Annotated[
        list[int] | None,
        typer.Option("-k", metavar="K", min=1, max=10**9, help="Show pass@K. May be repeated. Default: 1, 2, 5, 10..."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as one JSON object.")] = False,
    html: Annotated[
        Path | None, typer.Option("--html", metavar="FILE", help="Also write a page with plots and sample failures.")
    ] = None,
) -> None:
    """Summarise a batch's verdicts, pass@k, time and memory.

    Tasks with the same "group" are samples of one problem. The batch may still be running.
    """
    from sandyard.cli.reporting.reading import ResultsReader
    from sandyard.cli.reporting.summary import summarise
    from sandyard.cli.reporting.text import json_line, text_lines

    with reporting_failures():
        name = "stdin" if results == "-" else results
        with _open(results) as file:
            if html:
                _require_replaceable(html, file)
            summary = summarise(ResultsReader(file, name), ks or ())
        if html:
            from sandyard.cli.reporting.page import page

            html.parent.mkdir(parents=True, exist_ok=True)
            html.write_bytes(page(summary, Path(name).name).encode())
        show([json_line(summary)] if as_json else text_lines(summary))
        if html:
            say(f"The page is in {html}")


def _open(results: str) -> BinaryIO:
    try:
        return sys.stdin.buffer if results == "-" else open(results, "rb")
    except OSError as error:
        raise ConfigError(f"Cannot read the results file {results}: {error.strerror}") from None


def _require_replaceable(html: Path, results: BinaryIO) -> None:
    """Raise `ConfigError` if writing the page to `html` would destroy results."""
    if html == Path("-") or html.is_dir():
        raise ConfigError(f"--html needs the name of a file, such as report.html, not {html}")
    if not html.is_file():
        return
    if os.path.samestat(html.stat(), os.fstat(results.fileno())):
        raise ConfigError(f"{html} is the results file. Give --html another name.")
    # Results that come through a pipe cannot be traced to their file, so the content is checked too.
    with html.open("rb") as existing:
        if existing.read(1024).removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{"):
            raise ConfigError(f"{html} holds JSON, so it may be a results file. Give --html another name.")
