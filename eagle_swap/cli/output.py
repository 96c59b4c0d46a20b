"""Text and JSON output, and the conversion of errors to messages."""

from __future__ import annotations

import functools
import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Callable, NamedTuple

import click

from ..errors import EagleError
from ..utils import escape_control_characters, is_main_rank

if TYPE_CHECKING:
    from ..evaluate import Evaluation
    from ..train import AcceptanceResult


class CommandOutput(NamedTuple):
    """The result of a command: the object that it prints with `--json`, and the text that it prints otherwise."""

    json_object: dict[str, Any]
    text: str


def with_json_output(command: Callable[..., CommandOutput | None]) -> Any:
    """Add `--json` to `command`, print its result, and convert an `EagleError` to a message and exit code 1.

    Control characters are escaped, because answers and file headers are untrusted text.
    """

    @click.option("--json", "as_json", is_flag=True, help="Print one JSON object on standard output.")
    @functools.wraps(command)
    def run_command(*, as_json: bool, **parameters: Any) -> None:
        context = click.get_current_context()
        # `meta` is shared with subcommands, so `--json` may also precede one.
        as_json = as_json or context.meta.get("json", False)
        context.meta["json"] = as_json
        try:
            with redirect_stdout(sys.stderr):  # the original codebases print to standard output
                output = command(**parameters)
        except EagleError as error:
            if as_json:
                click.echo(json.dumps({"error": str(error)}))
            raise click.ClickException(escape_control_characters(error, keep_newlines=True)) from error
        is_main_process = is_main_rank()
        if output is None or not is_main_process:
            return
        if as_json:
            click.echo(json.dumps(output.json_object, indent=2, default=str))
        else:
            text = escape_control_characters(output.text, keep_newlines=True)
            try:
                click.echo(text)
            except UnicodeEncodeError:  # on Windows, redirected output has a legacy encoding
                click.echo(text.encode())

    return run_command


def format_table(rows: Sequence[Sequence[object]], alignments: str = "") -> str:
    """Format rows as padded columns. `alignments` has `<` or `>` for each column, and defaults to `<`."""
    escaped_rows = [[escape_control_characters(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*escaped_rows)]
    format_specs = [f"{alignment}{width}" for alignment, width in zip(alignments.ljust(len(widths), "<"), widths)]
    return "\n".join("  ".join(map(format, row, format_specs)).rstrip() for row in escaped_rows)


def format_evaluation(evaluation: Evaluation) -> str:
    """Format the scores, notes and summary of each candidate tower in `evaluation`."""
    if not evaluation.others:
        return _format_candidate(evaluation)
    candidates = evaluation.list_comparisons()
    return "\n\n".join(f"{candidate.protocol['label']}\n{_format_candidate(candidate)}" for candidate in candidates)


def format_acceptance(acceptance: AcceptanceResult) -> str:
    """Format each task of the acceptance check, and then the overall verdict."""
    sections = []
    for name, comparison in acceptance.tasks.items():
        task_comparison = replace(comparison, summary=f"This task alone: {comparison.summary}")
        sections.append(f"\nCheck of {acceptance.get_title(name)}: {format_evaluation(task_comparison)}")
    return "\n".join([*sections, f"\nOverall verdict: {acceptance.verdict or 'none'}. {acceptance.summary}"])


def _format_candidate(evaluation: Evaluation) -> str:
    rows = evaluation.format_rows()
    notes = list(evaluation.notes)
    if paper := evaluation.paper:
        paper_cells = {name: f"{before:.1f} to {paper['after'][name]:.1f}" for name, before in paper["before"].items()}
        paper_cells[""] = "paper"  # the header row has no metric name
        rows = [[*row, paper_cells.get(row[0], "")] for row in rows]
        notes += [f"The paper's {paper['source']} differs:", *(f"  {line}" for line in paper["differences"])]
    lines = [evaluation.counts_text, format_table(rows, "<>>>>>"), *notes]
    if evaluation.summary:
        lines.append(evaluation.summary)
    return "\n".join(lines)
