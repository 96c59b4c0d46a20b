"""Compares two sample logs of lmms-eval by the verdict rule of every other benchmark."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..errors import ConfigError, DataError
from ..inference import GenerationOutput
from ..utils import PathLike, format_truncated_list
from .lmms_logs import LogSample, SampleLog, extract_score, read_sample_log
from .metrics.binary import score_binary_answers
from .metrics.task_result import PrimaryMetric, TaskResult, build_ratio_metrics
from .metrics.verdict import MIN_IMAGE_COUNT
from .prediction_io import contains_question
from .reporting.evaluation import Evaluation, compare_paired
from .saved_comparison import describe_sources

# Words in the name of a metric that indicate its direction, where lmms-eval's record of it is missing.
_LOWER_IS_BETTER_WORDS = {
    *("wer", "cer", "mer", "mae", "mse", "rmse", "edit", "distance", "error", "loss", "perplexity", "ppl"),
    *("fail", "failure", "blocked", "refusal", "rejection", "toxicity", "asr", "bias", "fp", "fn"),
    *("chair", "hal", "hallucination"),
}
_HIGHER_IS_BETTER_WORDS = {
    "acc",
    "accuracy",
    "match",
    "score",
    "f1",
    "anls",
    "overall",
    "average",
    "all",
    "correct",
    "precision",
    "recall",
    "iou",
    "bleu",
    "rouge",
}
_POPE_QUESTIONS_PER_IMAGE = 6
_YES_NO_TRADEOFFS = ("precision", "recall", "f1")


class _MetricColumn(NamedTuple):
    """One metric's scores, `(2, sample_count)` for the two logs, which are 0 where `mask` is false."""

    scores: np.ndarray
    mask: np.ndarray

    @property
    def is_fraction(self) -> bool:
        return bool(self.scores.min() >= 0 and self.scores.max() <= 1)


def compare_logs(
    before: PathLike, after: PathLike, *, metric: str | None = None, lower_is_better: bool | None = None
) -> Evaluation:
    """Compare two sample logs of lmms-eval on one task, sample by sample. Loads no model.

    Args:
        before: The baseline's `*_samples_*.jsonl`, or a directory with one such file.
        after: The same for the candidate.
        metric: The metric of the verdict. Defaults to one that scores the most samples, preferably an accuracy.
        lower_is_better: Its direction. Defaults to that in lmms-eval's results file, or else to what its name implies.

    Returns:
        The paired comparison of each metric's mean over the samples: in percent if every score is from 0 to 1.

    Raises:
        ConfigError: If `metric` has no score per sample, or its direction is ambiguous.
        DataError: If a log is malformed, the logs have different samples, or no metric has a score per sample.
    """
    logs = read_sample_log(before), read_sample_log(after)
    notes = _check_same_samples(*logs)
    columns = _collect_columns(logs, metric, notes)
    metric = metric or max(columns, key=lambda name: int(columns[name].mask.sum()))
    directions = {name: _find_direction(name, logs) for name in columns}
    if lower_is_better is not None:
        directions[metric] = not lower_is_better
    elif directions[metric] is None:
        raise ConfigError(
            f"The direction of {metric} is unknown: lmms-eval's *_results.json is not beside {logs[0].path}, and the "
            "name does not imply one. Pass --higher-is-better or --lower-is-better."
        )
    elif not any(metric in log.higher_is_better for log in logs):
        direction = "higher" if directions[metric] else "lower"
        notes.append(f"By its name, {direction} is better for {metric}: no *_results.json beside the logs states it.")
    cluster_ids = _find_cluster_ids(logs[0], notes)
    verdict_metrics = _select_verdict_metrics(metric, columns, directions, cluster_ids)
    baseline, candidate = (
        _build_result(list(log.samples.values()), index, columns, verdict_metrics, cluster_ids)
        for index, log in enumerate(logs)
    )
    evaluation = compare_paired(baseline, candidate)
    evaluation.notes += notes
    for key, result in (("before", baseline), ("after", candidate)):
        if result.normalized and (
            count := np.sum(result.normalized.readable & (result.normalized.correct > result.correct))
        ):
            evaluation.notes.append(
                f"Of the answers {key}, {count:,} are correct in a form that lmms-eval scores 0, such as `Yes.`. "
                "`score pope --against` and `score vqa --against` read such answers."
            )
    evaluation.protocol = {
        "benchmark": f"lmms-eval {logs[0].task}" if logs[0].task else "lmms-eval",
        "metric": metric,
        "lower_is_better": verdict_metrics.lower_is_better,
        **describe_sources(before, after),
    }
    if limit := logs[0].limit or logs[1].limit:
        evaluation.protocol["limit"] = limit
        evaluation.notes.append(f"lmms-eval ran with --limit {limit:g}: not a benchmark result.")
    return evaluation


def _check_same_samples(baseline: SampleLog, candidate: SampleLog) -> list[str]:
    """Raise `DataError` unless the logs have the same questions and labels, and return notes on other differences."""
    remedy = "Run both models on the same task, dataset revision and --limit."
    if baseline.task and candidate.task and baseline.task != candidate.task:
        raise DataError(f"{baseline.path} is of {baseline.task}, but {candidate.path} is of {candidate.task}. {remedy}")
    for log, other_log in ((baseline, candidate), (candidate, baseline)):
        if missing_ids := [doc_id for doc_id in other_log.samples if doc_id not in log.samples]:
            raise DataError(
                f"{log.path} has {len(log.samples):,} samples and lacks doc_id {format_truncated_list(missing_ids)} "
                f"of the {len(other_log.samples):,} in {other_log.path}. {remedy}"
            )
    pairs = {doc_id: (sample, candidate.samples[doc_id]) for doc_id, sample in baseline.samples.items()}
    # The hash of a row may include the memory address of its image, and then differs on every sample.
    has_stable_hashes = any(first.doc_hash == second.doc_hash for first, second in pairs.values())
    for doc_id, (first, second) in pairs.items():
        for field in ("target", "question_id", "prompt", *(["doc_hash"] if has_stable_hashes else [])):
            values = getattr(first, field), getattr(second, field)
            is_same = values[0] == values[1] or None in values or (field == "prompt" and _is_same_question(*values))
            if not is_same:
                raise DataError(
                    f"doc_id {doc_id} is another sample in each log: its {field} is {str(values[0])[:80]!r} in "
                    f"{baseline.path} and {str(values[1])[:80]!r} in {candidate.path}. {remedy}"
                )
    if prompt_count := sum(first.prompt != second.prompt for first, second in pairs.values()):
        return [f"The prompts of {prompt_count:,} samples differ between the logs, which may explain a change."]
    return []


def _is_same_question(first: str, second: str) -> bool:
    return not first or not second or contains_question(first, second) or contains_question(second, first)


def _collect_columns(logs: Sequence[SampleLog], metric: str | None, notes: list[str]) -> dict[str, _MetricColumn]:
    """Return the metrics with a finite score on the same samples of both logs, and add a note on the others."""
    names = list(dict.fromkeys(name for sample in logs[0].samples.values() for name in sample.values))
    names.sort(key=lambda name: "acc" not in name.lower())
    columns = {}
    distinct_values = []
    for name in names:
        values = [[sample.values.get(name) for sample in log.samples.values()] for log in logs]
        # Metrics that log one object, such as POPE's accuracy and F1, differ only in the task's own aggregation.
        if any(isinstance(value, dict) for value in values[0]) and values in distinct_values:
            continue
        distinct_values.append(values)
        masks = np.array([[name in sample.values for sample in log.samples.values()] for log in logs])
        scores = np.array([[extract_score(name, value) for value in row] for row in values], dtype=float)
        mask = np.asarray(masks.any(axis=0))
        is_invalid = np.isnan(scores) & mask
        if not is_invalid.any():
            columns[name] = _MetricColumn(np.where(mask, scores, 0), mask)
        elif metric in (None, name) and 2 * is_invalid.sum() < mask.sum():
            # Omitting a metric for a few failed samples would silently move the verdict to another one.
            log_index, sample_index = np.argwhere(is_invalid)[0]
            raise DataError(
                f"{logs[log_index].path}, doc_id {list(logs[log_index].samples)[sample_index]}, has the {name} "
                f"{str(values[log_index][sample_index])[:80]}; expected a finite score, as in the other samples. Run "
                "that sample again, remove it from both logs, or pass another --metric."
            )
    if not columns:
        raise DataError(
            f"No metric has a finite score for each sample of both {logs[0].path} and {logs[1].path}. The first has "
            f"{format_truncated_list(names, 12) or 'no metrics'}. If the task scores only whole runs, as CIDEr does, "
            "or on a server, there is nothing to pair: use `score ... --against` where it has the benchmark."
        )
    if metric is not None and metric not in columns:
        raise ConfigError(
            f"`metric` must be one of {', '.join(columns)}, which are means of a score per sample, not {metric!r}."
        )
    if omitted_names := [name for name in names if name not in columns]:
        notes.append(f"Not compared, as not a mean of finite scores: {format_truncated_list(omitted_names, 12)}.")
    if any(isinstance(value, dict) for sample in logs[0].samples.values() for value in sample.values.values()):
        notes.append("Each figure is a mean over samples. lmms-eval's own may pair or weight them, as for MME.")
    if raw_names := [name for name, column in columns.items() if not column.is_fraction]:
        notes.append(f"In the log's own unit, and not in percent: {', '.join(raw_names)}.")
    return columns


def _find_direction(metric: str, logs: Sequence[SampleLog]) -> bool | None:
    """Return whether higher is better, or None if neither lmms-eval's record nor the name decides it."""
    recorded_directions = {log.higher_is_better[metric] for log in logs if metric in log.higher_is_better}
    if recorded_directions:
        return recorded_directions.pop() if len(recorded_directions) == 1 else None
    words = set(re.findall(r"[a-z0-9]+", metric.lower()))
    is_lower, is_higher = bool(words & _LOWER_IS_BETTER_WORDS), bool(words & _HIGHER_IS_BETTER_WORDS)
    return is_higher if is_lower != is_higher else None


def _find_cluster_ids(log: SampleLog, notes: list[str]) -> list[str]:
    """Group the samples by image, as far as the log shows it."""
    samples = list(log.samples.values())
    if all(sample.image_id for sample in samples):
        return [str(sample.image_id) for sample in samples]
    if "pope_accuracy" in samples[0].values and all(map(str.isdecimal, log.samples)):
        return [str(int(doc_id) // _POPE_QUESTIONS_PER_IMAGE) for doc_id in log.samples]
    question_ids = [sample.question_id for sample in samples]
    if all(question_ids) and len(set(question_ids)) < len(samples):  # MME's id names the image
        return list(map(str, question_ids))
    notes.append(
        "The log names no images, so samples count as independent. If they share images, intervals are narrow."
    )
    return list(log.samples)


def _select_verdict_metrics(
    metric: str, columns: dict[str, _MetricColumn], directions: dict[str, bool | None], cluster_ids: Sequence[str]
) -> PrimaryMetric:
    """A metric on a part of the samples of `metric` is a category, and only blocks `better`."""
    mask = columns[metric].mask
    other_names = [
        name
        for name, column in columns.items()
        if name != metric
        and directions[name] is not None
        and len(set(np.array(cluster_ids)[column.mask])) >= MIN_IMAGE_COUNT
    ]
    category_names = [
        name for name in other_names if mask[columns[name].mask].all() and columns[name].mask.sum() < mask.sum()
    ]
    return PrimaryMetric(
        metric,
        lower_is_better=not directions[metric],
        secondary_metrics=tuple(name for name in other_names if name not in category_names),
        tradeoffs=tuple(category_names),
        error_rates=tuple(name for name in other_names if not directions[name]),
    )


def _build_result(
    samples: Sequence[LogSample],
    log_index: int,
    columns: dict[str, _MetricColumn],
    verdict_metrics: PrimaryMetric,
    cluster_ids: Sequence[str],
) -> TaskResult:
    # Every metric is reported multiplied by 100.
    ratios = {
        name: (column.scores[log_index] / (1 if column.is_fraction else 100), column.mask)
        for name, column in columns.items()
    }
    column = columns[verdict_metrics.metric]
    scores = column.scores[log_index]
    result = TaskResult(
        image_ids=cluster_ids,
        labels=np.array([sample.target for sample in samples], dtype=object),
        correct=np.where(column.mask, 1 - scores if verdict_metrics.lower_is_better else scores, 0),
        metrics=build_ratio_metrics(**ratios),
        unit="samples",
        primary_metric=verdict_metrics,
        prediction_counts=column.mask.astype(float),
    )
    labels = [sample.target.lower().rstrip(".") for sample in samples]
    is_accuracy = not verdict_metrics.lower_is_better and np.isin(column.scores, (0, 1)).all()
    if is_accuracy and set(labels) == {"yes", "no"}:
        return _add_yes_no_checks(result, [label == "yes" for label in labels], samples, column.mask)
    return result


def _add_yes_no_checks(
    result: TaskResult, labels: Sequence[bool], samples: Sequence[LogSample], mask: np.ndarray
) -> TaskResult:
    """Keep a shift between yes and no, or from `Yes.` to `yes`, from counting as a gain, as in `score pope`."""
    answers = [GenerationOutput(sample.response.strip().capitalize(), None) for sample in samples]
    binary = score_binary_answers(result.image_ids, labels, answers)
    assert binary.normalized is not None

    def compute_metrics(weights: np.ndarray) -> dict[str, np.ndarray]:
        metrics, binary_metrics = result.metrics(weights), binary.metrics(weights * mask)
        names = (*_YES_NO_TRADEOFFS, "yes_rate", "readable")
        return {**metrics, **{name: binary_metrics[name] for name in names if name not in metrics}}

    verdict_metrics = result.primary_metric
    return replace(
        result,
        metrics=compute_metrics,
        primary_metric=verdict_metrics._replace(
            secondary_metrics=(*verdict_metrics.secondary_metrics, "readable"),
            tradeoffs=(*verdict_metrics.tradeoffs, *_YES_NO_TRADEOFFS),
        ),
        normalized=binary.normalized._replace(readable=binary.normalized.readable & mask),
    )
