"""The one rule that turns a paired comparison into a verdict."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from .resampling import compute_interval
from .task_result import PrimaryMetric, Scores

BETTER = "better"
WORSE = "worse"
NO_MEASURABLE_CHANGE = "no measurable change"
# No permutation test on 5 clusters can reach p <= 0.05, and a percentile interval on under 10 is far too narrow.
MIN_IMAGE_COUNT = 10
SIGNIFICANCE_LEVEL = 0.05
# A secondary metric blocks `better` at 95%. There are several of them, so one alone gives `worse` only at this level.
_REGRESSION_LEVEL = 99


class Evidence(NamedTuple):
    """The measurements that a verdict is decided from.

    Attributes:
        changes: The change of each metric in percentage points, or None where it is undefined.
        resampled_changes: The bootstrap distribution of each change that has one.
        p_value: The permutation test's p-value for the primary metric.
        content_direction: 1, -1 or 0 for a significant gain, loss or neither, once the form of the answers is
            normalized. None if no answer's form affects its score.
        is_unchanged: Whether every item has the same outcome in both runs.
    """

    changes: Scores
    resampled_changes: Mapping[str, np.ndarray]
    p_value: float
    content_direction: int | None
    is_unchanged: bool


class Decision(NamedTuple):
    """A verdict, and the metrics that count against one.

    Attributes:
        verdict: `better`, `worse`, `no measurable change`, or None for the reason in `summary`.
        summary: The verdict and its evidence, as text.
        regressions: The primary and secondary metrics that are significantly worse.
        harmed_metrics: `regressions`, and the primary metric if it is significantly worse either as scored or after
            normalization.
        declined_metrics: The secondary metrics that are worse by their 95% interval.
    """

    verdict: str | None
    summary: str
    regressions: list[str]
    harmed_metrics: tuple[str, ...] = ()
    declined_metrics: tuple[str, ...] = ()


def compute_direction(resampled_changes: np.ndarray | None, level: float = 95) -> int:
    """Return 1 or -1 if the interval of the change lies above or below zero, and otherwise 0."""
    if resampled_changes is None:
        return 0
    low, high = compute_interval(resampled_changes, level)
    return 1 if low > 0 else -1 if high < 0 else 0


def decide_verdict(primary_metric: PrimaryMetric, evidence: Evidence) -> Decision:
    """Return `better` only for a significant gain that is not due to form and that no other metric contradicts."""
    compute_gain = partial(_compute_gain, primary_metric, evidence)
    gain = compute_gain(primary_metric.metric) if evidence.p_value <= SIGNIFICANCE_LEVEL else 0
    decision = _apply_rule(primary_metric, evidence, gain)
    primary_names = [primary_metric.metric] if -1 in (gain, evidence.content_direction) else []
    return decision._replace(
        harmed_metrics=tuple(dict.fromkeys([*primary_names, *decision.regressions])),
        declined_metrics=tuple(name for name in primary_metric.secondary_metrics if compute_gain(name) < 0),
    )


def _compute_gain(primary_metric: PrimaryMetric, evidence: Evidence, name: str, level: float = 95) -> int:
    """Return 1 if the interval of the metric `name` shows a gain, -1 if a loss beyond its tolerance, and else 0."""
    if name not in evidence.resampled_changes:
        return 0
    changes = evidence.resampled_changes[name]
    low, high = compute_interval(-changes if primary_metric.is_lower_better(name) else changes, level)
    return 1 if low > 0 else -1 if high < -primary_metric.tolerances.get(name, 0) else 0


def _apply_rule(primary_metric: PrimaryMetric, evidence: Evidence, gain: int) -> Decision:
    """`gain` is 1, -1 or 0 for a significant gain of the primary metric, a significant loss or neither."""
    primary_name = primary_metric.metric
    compute_gain = partial(_compute_gain, primary_metric, evidence)
    other_names = (*primary_metric.secondary_metrics, *primary_metric.tradeoffs)
    losses = [name for name in other_names if compute_gain(name) < 0]
    regressions = [name for name in primary_metric.secondary_metrics if compute_gain(name, _REGRESSION_LEVEL) < 0]
    change_text = _describe_primary_change(primary_name, evidence)
    loss_text = "".join(f" But {_describe_loss(name, evidence.changes)}." for name in losses)

    # A change of form can produce a gain or a loss, and can hide a loss.
    is_form_effect = evidence.content_direction not in (None, gain) if gain else evidence.content_direction == -1
    if is_form_effect and not (gain <= 0 and "readable" in regressions):
        content = {1: "are better", 0: "show no measurable change", -1: "are worse"}[evidence.content_direction or 0]
        summary = (
            f"No verdict: {change_text}, but the change depends on the form of the answers. After "
            f"normalization, the answers that are readable in both runs {content}."
        )
        return Decision(None, summary, regressions)
    if gain < 0:
        return Decision(WORSE, f"Worse: {change_text}.{_describe_auc(evidence, gain)}", [primary_name, *regressions])
    if gain > 0 and losses:
        return Decision(None, f"No verdict: {change_text}.{loss_text}{_describe_auc(evidence, gain)}", regressions)
    if gain > 0:
        return Decision(BETTER, f"Better: {change_text}.{_describe_auc(evidence, gain)}", [])
    if regressions:
        descriptions = ", ".join(_describe_loss(name, evidence.changes) for name in regressions)
        return Decision(WORSE, f"Worse: {descriptions}; {change_text}.", regressions)
    if primary_name not in evidence.resampled_changes:
        return Decision(None, f"No verdict: {change_text}.{loss_text}", [])
    if compute_gain(primary_name):
        change_text += f", but the permutation test does not rule out chance (p = {evidence.p_value:.3f})"
    elif primary_name in primary_metric.tolerances and not evidence.is_unchanged:
        change_text += f", not significantly beyond the tolerance of {primary_metric.tolerances[primary_name]:g} points"
    return Decision(NO_MEASURABLE_CHANGE, f"No measurable change: {change_text}.{loss_text}", [])


def _describe_primary_change(name: str, evidence: Evidence) -> str:
    if name not in evidence.resampled_changes:
        return f"{name} is undefined (0/0) in at least one run"
    if evidence.is_unchanged:
        return f"{name} is the same on every image"
    low, high = compute_interval(evidence.resampled_changes[name])
    return f"{name} {evidence.changes[name]:+.1f} points (95% interval {low:+.1f} to {high:+.1f})"


def _describe_loss(name: str, changes: Scores) -> str:
    points = changes[name] or 0.0
    return f"{name} {'rose' if points > 0 else 'fell'} ({points:+.1f})"


def _describe_auc(evidence: Evidence, gain: int) -> str:
    """Distinguish a change in discrimination from a shift of the threshold between yes and no."""
    if "auc" not in evidence.resampled_changes:
        return ""
    points = evidence.changes["auc"]
    auc_direction = compute_direction(evidence.resampled_changes["auc"])
    if auc_direction == gain:
        return f" AUC moved with it ({points:+.1f}), so this is not only a shift between yes and no."
    yes_direction = compute_direction(evidence.resampled_changes["yes_rate"])
    if auc_direction < 0:
        return ""  # already named as a loss
    if not yes_direction:
        return f" AUC ({points:+.1f}) does not confirm it."
    word = "yes" if yes_direction > 0 else "no"
    return f" AUC ({points:+.1f}) does not confirm it: the model merely says {word} more often."
