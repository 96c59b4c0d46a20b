"""Reads a sample log of lmms-eval, as its `--log_samples` writes it, and the results file beside it."""

from __future__ import annotations

import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import DataError
from ..utils import PathLike, format_truncated_list, normalize_id, read_json_object, read_json_values

_LOG_NAME = re.compile(r"(.+?)_samples_(.+)\.jsonl")
# Every other field of a sample is the value of a metric.
_SAMPLE_FIELDS = {
    *("doc_id", "doc", "target", "arguments", "input", "input_media", "resps", "filtered_resps", "token_counts"),
    *("doc_hash", "prompt_hash", "target_hash", "filter", "metrics", "submission", "bypass"),
}
_SCORE_KEYS = ("score", "is_correct", "correct", "accuracy", "acc")
_IMAGE_KEYS = ("image_id", "imageId", "image_source", "image_path", "image", "pair_index")


class LogSample(NamedTuple):
    """One sample.

    Attributes:
        target: The label, as text.
        prompt: The text that the model received, or an empty string.
        response: The model's output after lmms-eval's filters.
        values: Each metric's value as it was logged: a number, or an object for the task's own aggregation.
        question_id: The id in the dataset, if the log has it.
        image_id: What identifies the image, if the log has it.
        doc_hash: The hash of the dataset's row, if the log has it.
    """

    target: str
    prompt: str
    response: str
    values: dict[str, Any]
    question_id: str | None
    image_id: str | None
    doc_hash: str | None


class SampleLog(NamedTuple):
    """One task's log.

    Attributes:
        path: The file.
        task: The task's name, if the file has lmms-eval's name.
        samples: The samples by `doc_id`, in its order.
        higher_is_better: The direction of each metric that lmms-eval recorded.
        limit: The `--limit` of the run, if it was recorded.
    """

    path: Path
    task: str | None
    samples: dict[str, LogSample]
    higher_is_better: dict[str, bool]
    limit: float | None


def read_sample_log(path: PathLike) -> SampleLog:
    """Read a log in JSON Lines, or in the JSON object of lmms-eval before 0.3. A directory must hold exactly one.

    Raises:
        DataError: If the file is not such a log, or has a `doc_id` more than once.
    """
    path = _find_log(Path(path))
    name_match = _LOG_NAME.fullmatch(path.name)
    task = name_match[2] if name_match else None
    higher_is_better, limit = (
        _read_results_file(path.with_name(f"{name_match[1]}_results.json"), task) if name_match else ({}, None)
    )
    records = read_json_values(path)
    if len(records) == 1 and isinstance(records[0], dict) and isinstance(records[0].get("logs"), list):
        higher_is_better = _read_metric_list(records[0].get("model_configs"))
        records = records[0]["logs"]
    elif len(records) == 1 and isinstance(records[0], list):
        records = records[0]
    samples = {}
    for record_number, record in enumerate(records, 1):
        if not isinstance(record, dict) or record.get("doc_id") is None:
            raise DataError(
                f"{path}, record {record_number}, has no `doc_id`, so it is not a sample of lmms-eval. Pass the "
                "*_samples_*.jsonl that --log_samples writes. For other answer files, use `score ... --against`."
            )
        doc_id = normalize_id(record["doc_id"])
        if doc_id in samples:
            raise DataError(f"{path} has doc_id {doc_id} more than once. Keep the samples of one run and one filter.")
        samples[doc_id] = _parse_sample(record)
    if not samples:
        raise DataError(f"{path} holds no samples.")
    ordered_samples = dict(sorted(samples.items(), key=lambda item: (len(item[0]), item[0])))
    return SampleLog(path, task, ordered_samples, higher_is_better, limit)


def extract_score(metric: str, value: Any) -> float | None:
    """Return the finite score in one sample's `value` of `metric`, or None if only the task's own code can score it."""
    if isinstance(value, dict):
        if key := next((key for key in (*_SCORE_KEYS, metric) if key in value), None):
            value = value[key]
        elif isinstance(value.get("pred"), str) and re.fullmatch("[A-Za-z]", str(value.get("answer"))):
            value = value["pred"].strip().lower() == value["answer"].lower()  # SEED-Bench's rule
    if isinstance(value, str):  # lmms-eval writes NumPy's float32 and bool as text
        with suppress(ValueError):
            value = float({"True": "1", "False": "0"}.get(value, value))
    return float(value) if isinstance(value, (int, float)) and math.isfinite(value) else None


def _find_log(path: Path) -> Path:
    if not path.is_dir():
        return path
    paths = sorted(path.rglob("*_samples_*.jsonl"))
    if len(paths) != 1:
        names = f" ({format_truncated_list([log_path.name for log_path in paths])})" if paths else ""
        raise DataError(f"{path} has {len(paths)} sample logs{names}; expected 1. Pass one *_samples_*.jsonl file.")
    return paths[0]


def _read_results_file(path: Path, task: str | None) -> tuple[dict[str, bool], float | None]:
    results = read_json_object(path) if path.is_file() else {}
    directions = _get_object(_get_object(results, "higher_is_better"), str(task))
    limit = _get_object(results, "config").get("limit")
    return (
        {metric: value for metric, value in directions.items() if isinstance(value, bool)},
        limit if isinstance(limit, (int, float)) and limit > 0 else None,
    )


def _read_metric_list(task_config: Any) -> dict[str, bool]:
    entries = task_config.get("metric_list") if isinstance(task_config, dict) else None
    return {
        str(entry.get("metric")): entry["higher_is_better"]
        for entry in (entries if isinstance(entries, list) else ())
        if isinstance(entry, dict) and isinstance(entry.get("higher_is_better"), bool)
    }


def _get_object(container: dict[str, Any], key: str) -> dict[str, Any]:
    value = container.get(key)
    return value if isinstance(value, dict) else {}


def _parse_sample(record: dict[str, Any]) -> LogSample:
    values = {name: value for name, value in record.items() if name not in _SAMPLE_FIELDS}
    sources = [
        value for value in (record.get("doc"), *values.values(), record.get("submission")) if isinstance(value, dict)
    ]

    def find_id(keys: tuple[str, ...]) -> str | None:
        candidates = (source.get(key) for key in keys for source in sources)
        return next((normalize_id(value) for value in candidates if isinstance(value, (str, int))), None)

    return LogSample(
        target=str(record.get("target", "")).strip(),
        prompt=_get_first_text(record.get("input") or record.get("arguments")),
        response=_get_first_text(record.get("filtered_resps", record.get("resps"))),
        values=values,
        question_id=find_id(("question_id",)),
        image_id=_get_first_text(record.get("input_media")) or find_id(_IMAGE_KEYS),
        doc_hash=record.get("doc_hash"),
    )


def _get_first_text(value: Any) -> str:
    while isinstance(value, list) and value:
        value = value[0]
    return value if isinstance(value, str) else ""
