"""Lists, counts, scores, sizes, durations and exceptions as text."""

from __future__ import annotations

from collections.abc import Iterable

from .inflection import pluralize_name


def escape_control_characters(text: object, *, keep_newlines: bool = False) -> str:
    """Return `str(text)` with each non-printable character replaced by its Python escape sequence."""
    allowed = "\n" if keep_newlines else ""
    return "".join(char if char.isprintable() or char in allowed else ascii(char)[1:-1] for char in str(text))


def format_truncated_list(items: Iterable[object], limit: int = 3) -> str:
    """Join the first `limit` items, and give the count of the others."""
    names = [str(item) for item in items]
    suffix = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + suffix


def format_count(count: int, noun: str) -> str:
    """Return `count` and `noun`, which is plural unless `count` is 1."""
    return f"{count:,} {noun if count == 1 else pluralize_name(noun)}"


def format_decimal(value: float) -> str:
    """Format a nonnegative `value` with one decimal, or with two significant digits if it is below 1."""
    return f"{value:.1f}" if value >= 1 else f"{value:.2g}"


def format_score(score: object, format_spec: str = ".1f") -> str:
    """Format a number. `None`, which stands for 0/0, and any other non-numeric value give `undefined`."""
    return format(score, format_spec) if isinstance(score, (int, float)) else "undefined"


def summarize_exception(error: BaseException) -> str:
    """Return the first line of the message, or the name of the type if the message is empty."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def format_bytes(byte_count: float) -> str:
    """Format a size in decimal MB or GB."""
    return f"{byte_count / 1e9:.1f} GB" if byte_count >= 1e9 else f"{byte_count / 1e6:.0f} MB"


def format_duration(seconds: float) -> str:
    """Format a duration in seconds, minutes or hours."""
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
