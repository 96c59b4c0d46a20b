"""Size-limited readers for text, JSON, JSON Lines and YAML. Each raises `DataError` for an unreadable file."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO, Union

from ..errors import DataError

PathLike = Union[str, "os.PathLike[str]"]

MAX_TEXT_BYTES = 4 * 10**9

_NON_WHITESPACE = re.compile(r"\S")


@contextmanager
def open_text(path: PathLike) -> Iterator[TextIO]:
    """Open a UTF-8 file, skipping a byte order mark and leaving line endings untranslated."""
    try:
        if os.path.getsize(path) > MAX_TEXT_BYTES:
            raise DataError(f"{path} is larger than the limit of {MAX_TEXT_BYTES // 10**9} GB for a text file.")
        with open(path, encoding="utf-8-sig", newline="") as file:
            yield file
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def read_text(path: PathLike) -> str:
    """Return the content of a UTF-8 file."""
    with open_text(path) as file:
        return file.read()


def read_json_values(path: PathLike, *, skip_invalid_lines: bool = False) -> list[Any]:
    """Return every top-level JSON value in a file: one for a JSON file, and one per line for JSON Lines.

    Args:
        path: The file.
        skip_invalid_lines: Skip a line that is not valid JSON, such as one that a killed process left incomplete,
            instead of raising `DataError`.
    """
    text = read_text(path)
    decoder = json.JSONDecoder()
    values = []
    offset = 0
    while value_start := _NON_WHITESPACE.search(text, offset):
        try:
            value, offset = decoder.raw_decode(text, value_start.start())
            values.append(value)
        except json.JSONDecodeError as error:
            if not skip_invalid_lines:
                raise DataError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from error
            offset = text.find("\n", value_start.start())
            if offset == -1:
                break
        except RecursionError as error:
            raise DataError(f"{path} is nested too deeply to be read as JSON.") from error
    return values


def read_json_object(path: PathLike) -> dict[str, Any]:
    """Return the content of a file that holds exactly one JSON object."""
    values = read_json_values(path)
    if len(values) != 1 or not isinstance(values[0], dict):
        raise DataError(f"{path} should hold one JSON object, but holds {_describe_values(values)}.")
    return values[0]


def read_records(path: PathLike) -> list[dict[str, Any]]:
    """Return the objects of a JSON array or a JSON Lines file, as `normalize_records` returns them."""
    values = read_json_values(path)
    is_array = len(values) == 1 and isinstance(values[0], list)
    return normalize_records(values[0] if is_array else values, path)


def normalize_records(records: list[Any], path: PathLike) -> list[dict[str, Any]]:
    """Check that `records`, read from `path`, is a non-empty list of objects, and strip and lower-case their keys."""
    if not records:
        raise DataError(f"{path} holds no records.")
    for position, record in enumerate(records, 1):
        if not isinstance(record, dict):
            raise DataError(f"{path}, record {position}: expected an object in braces, but found {str(record)[:40]!r}.")
    return [{key.strip().lower(): value for key, value in record.items()} for record in records]


def read_strings(path: PathLike) -> list[str]:
    """Return the stripped, non-empty strings of a `.json` array, or the lines of any other file."""
    if Path(path).suffix.lower() == ".json":
        entries = next(iter(read_json_values(path)), None)
        if not isinstance(entries, list) or not all(isinstance(entry, str) for entry in entries):
            raise DataError(f"{path} should hold one JSON array of strings.")
    else:
        entries = read_text(path).splitlines()
    strings = [entry.strip() for entry in entries if entry.strip()]
    if not strings:
        raise DataError(f"{path} is empty.")
    return strings


def read_yaml(path: PathLike) -> dict[str, Any]:
    """Return the top-level mapping of a YAML file, without constructing Python objects. Rejects a repeated key."""
    import yaml

    class UniqueKeyLoader(yaml.SafeLoader):
        def compose_mapping_node(self, anchor: Any) -> Any:
            node = super().compose_mapping_node(anchor)
            seen_keys = set()
            for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode) and key.value != "<<"):
                if key.value in seen_keys:
                    raise DataError(f"{path}, line {key.start_mark.line + 1}: the key {key.value!r} repeats. Keep one.")
                seen_keys.add(key.value)
            return node

    text = read_text(path)
    try:
        content = yaml.load(text, UniqueKeyLoader)
    except yaml.YAMLError as error:
        hint = " Replace its non-breaking spaces with plain ones." if "\xa0" in text else ""
        raise DataError(f"{path} is not valid YAML: {' '.join(str(error).split())}{hint}") from error
    if not isinstance(content, dict):
        raise DataError(f"{path} should hold settings, one `name: value` per line.")
    return content


def _describe_values(values: list[Any]) -> str:
    return f"a value of type {type(values[0]).__name__}" if len(values) == 1 else f"{len(values):,} values"
