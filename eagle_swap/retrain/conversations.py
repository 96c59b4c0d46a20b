"""Reads and validates LLaVA's instruction data."""

from __future__ import annotations

import hashlib
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from ..errors import DataError
from ..utils import PathLike, logger, read_json_values
from .media import describe_unsupported_media

IMAGE_PLACEHOLDER = "<image>"
UNSUPPORTED_MEDIA_REASON = "unsupported media"
_ROLES = ("human", "gpt")
_ROLE_BY_SPELLING = {"human": "human", "user": "human", "gpt": "gpt", "assistant": "gpt"}
_MAX_LISTED_ERRORS = 20
_MAX_MALFORMED_FRACTION = 0.001


class Conversation(NamedTuple):
    """One record.

    Attributes:
        record_index: The record's index in its file, from 0.
        image: The image's relative path, or None for a text-only record.
        turns: Questions and answers, alternating.
    """

    record_index: int
    image: str | None
    turns: tuple[str, ...]

    @property
    def word_count(self) -> int:
        return sum(len(turn.split()) for turn in self.turns)

    def to_dict(self) -> dict[str, Any]:
        """Return the record in LLaVA's format."""
        turns = [{"from": _ROLES[index % 2], "value": turn} for index, turn in enumerate(self.turns)]
        return {"id": self.record_index, **({"image": self.image} if self.image else {}), "conversations": turns}


class _UnsupportedMediaError(ValueError):
    """A record refers to a video or to other media that the model does not accept."""


def read_conversations(path: PathLike) -> list[Conversation]:
    """Return the records of `read_supported_records`, and reject unsupported media."""
    return read_supported_records(path, skip_unsupported=False)[0]


def read_supported_records(path: PathLike, skip_unsupported: bool) -> tuple[list[Conversation], dict[str, int]]:
    """Return the records in `path`, and the number of dropped ones by reason. Malformed ones are logged by index.

    Raises:
        DataError: If more than `_MAX_MALFORMED_FRACTION` of the records are malformed, or if one refers to
            unsupported media and `skip_unsupported` is false.
    """
    values = _read_record_values(path)
    records = []
    error_messages = []
    unsupported_count = 0
    for index, value in enumerate(values):
        try:
            records.append(_parse_record(index, value))
        except ValueError as error:
            if isinstance(error, _UnsupportedMediaError):
                unsupported_count += 1
                if skip_unsupported:
                    continue
            error_messages.append(f"index {index}: {error}")
    if error_messages:
        message = _format_record_errors(path, error_messages)
        max_malformed_count = int(len(values) * _MAX_MALFORMED_FRACTION)
        if unsupported_count and not skip_unsupported:
            raise DataError(message)
        if len(error_messages) > max_malformed_count:
            raise DataError(
                f"{message}\nCorrect or remove them. At most {_MAX_MALFORMED_FRACTION:.1%} of the records "
                f"({max_malformed_count:,} of {len(values):,}) are dropped as malformed."
            )
        logger.warning(f"{message}\nThey are dropped.")
    if not records:
        raise DataError(f"{path} holds no records" + (" with only an image or text." if unsupported_count else "."))
    dropped_counts = {"malformed": len(error_messages), UNSUPPORTED_MEDIA_REASON: unsupported_count}
    return records, {reason: count for reason, count in dropped_counts.items() if count}


def read_records_ignoring_media(path: PathLike) -> list[Conversation]:
    """Return the well-formed records as release 0.1.0 read them: with the text of those that have unsupported media."""
    records = []
    for index, value in enumerate(_read_record_values(path)):
        with suppress(ValueError):
            records.append(_parse_record(index, value, check_media=False))
    return records


def compute_records_hash(records: list[Conversation]) -> str:
    """Return the `data` entry of `eagle_retrain.json`. Its inputs and their order are part of the stored format."""
    digest = hashlib.sha256()
    for record in records:
        digest.update(ascii((record.image, record.turns)).encode())
    return digest.hexdigest()[:16]


def _read_record_values(path: PathLike) -> list[Any]:
    values = read_json_values(path)
    return values[0] if len(values) == 1 and isinstance(values[0], list) else values


def _format_record_errors(path: PathLike, error_messages: list[str]) -> str:
    lines = [f"{path} has malformed records ({len(error_messages):,}):", *error_messages[:_MAX_LISTED_ERRORS]]
    if len(error_messages) > _MAX_LISTED_ERRORS:
        lines.append(f"and {len(error_messages) - _MAX_LISTED_ERRORS:,} more")
    return "\n  ".join(lines)


def _parse_record(index: int, value: Any, *, check_media: bool = True) -> Conversation:
    fields = _normalize_keys(value, "it")
    image = fields.get("image") or None
    if not isinstance(fields.get("conversations"), list):
        raise ValueError("it has no list of conversations")
    turns = [_normalize_keys(turn, "a turn") for turn in fields["conversations"]]
    roles = [_ROLE_BY_SPELLING.get(str(turn.get("from")).strip().lower()) for turn in turns]
    questions = [str(turn.get("value")) for turn, role in zip(turns, roles) if role == "human"]
    if check_media and (evidence := describe_unsupported_media(fields, questions)):
        raise _UnsupportedMediaError(
            f"{evidence}, but LLaVA takes only text and one file under 'image'. --skip-missing drops such records"
        )
    if image is not None and not isinstance(image, str):
        raise ValueError("its image is not the name of one file")
    if roles[:1] != ["human"]:  # LLaVA skips one leading turn that is not the user's
        turns = turns[1:]
        roles = roles[1:]
    if len(roles) < 2 or roles != [_ROLES[turn_index % 2] for turn_index in range(len(roles))]:
        raise ValueError("its turns must alternate between human and gpt, with at least one answer")
    texts: list[Any] = [turn.get("value") for turn in turns]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("a turn's value is not text")
    if image is None:
        if texts[0].strip().startswith(IMAGE_PLACEHOLDER) or texts[0].strip().endswith(IMAGE_PLACEHOLDER):
            raise ValueError(f"it has the placeholder {IMAGE_PLACEHOLDER}, but has no image")
        return Conversation(index, None, tuple(texts))
    if sum(text.count(IMAGE_PLACEHOLDER) for text in texts) != 1 or IMAGE_PLACEHOLDER not in "".join(texts[::2]):
        raise ValueError(f"it has an image, so {IMAGE_PLACEHOLDER} must appear exactly once, in a human turn")
    image_name = str(PurePosixPath(image.strip().replace("\\", "/")))
    return Conversation(index, image_name, tuple(map(_move_placeholder_to_start, texts)))


def _move_placeholder_to_start(text: str) -> str:
    if IMAGE_PLACEHOLDER not in text:
        return text
    return f"{IMAGE_PLACEHOLDER}\n{text.replace(IMAGE_PLACEHOLDER, '').strip()}".strip()


def _normalize_keys(value: Any, description: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{description} is not an object in braces")
    return {key.strip().lower(): item for key, item in value.items()}
