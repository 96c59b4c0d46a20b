"""`eagle-swap table`."""

from __future__ import annotations

import click

from .output import CommandOutput, with_json_output


@click.command("table")
@click.argument("paths", metavar="DIR...", nargs=-1, required=True)
@click.option(
    "--format",
    "table_format",
    type=click.Choice(["markdown", "csv", "latex"], case_sensitive=False),
    default="markdown",
    help="The output format.",
    show_default=True,
)
@with_json_output
def command(*, paths: tuple[str, ...], table_format: str) -> CommandOutput:
    """Merge the results of `eval` and `eval suite` into the paper's tables, with intervals."""
    from ..evaluate import build_table

    table = build_table(paths)
    text = table.render(table_format)
    return CommandOutput({**table.as_dict(), "text": text}, text.removesuffix("\n"))
