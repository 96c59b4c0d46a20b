"""Writes a run's metrics to a JSON Lines file and a plot, and optionally to TensorBoard or Weights & Biases."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Callable

from ..errors import ConfigError
from ..files import atomic_file, write_text
from ..utils import require_packages
from .output_paths import OutputPaths

MetricsRecord = dict[str, Any]
Tracker = Callable[[MetricsRecord], None]
DISPLAYED_VALIDATION_METRICS = ("accuracy", "auc", "yes_rate", "mean_accuracy")
_MAX_POINTS_WITH_MARKERS = 19


def save_metrics(output_paths: OutputPaths, records: list[MetricsRecord], loss_names: Iterable[str]) -> None:
    """Replace the metrics file and its plot. `loss_names` are the keys of `records` that are plotted as losses."""
    from matplotlib.figure import Figure

    write_text(output_paths.metrics, "".join(json.dumps(record) + "\n" for record in records), replace=True)
    panels = {
        "losses": loss_names,
        "validation": [f"validation/{name}" for name in DISPLAYED_VALIDATION_METRICS],
        "token cosine to the original": ["token_cosine"],
        "images/s": ["images_per_s"],
    }
    flat_records = [_flatten_record(record) for record in records]
    figure = Figure(figsize=(14, 3.2))
    # An automatic layout would draw the figure several times, and each tick label is slow to draw.
    margins = {"left": 0.05, "right": 0.99, "bottom": 0.15, "top": 0.9, "wspace": 0.3}
    for axes, (title, metric_names) in zip(figure.subplots(1, len(panels), gridspec_kw=margins), panels.items()):
        axes.locator_params(nbins=4)
        axes.locator_params("x", integer=True)
        for name in metric_names:
            points = [(record["step"], record[name]) for record in flat_records if name in record]
            if points:
                marker = "o" if len(points) <= _MAX_POINTS_WITH_MARKERS else None
                axes.plot(*zip(*points), marker=marker, label=name.rpartition("/")[2])
        axes.set_title(title, y=1)
        axes.set_xlabel("step")
        if len(axes.lines) > 1:
            axes.legend(frameon=False)
    with atomic_file(output_paths.metrics_plot, replace=True) as temp_path:
        figure.savefig(temp_path, format="png")


@contextmanager
def open_tracker(log_to: str | None, output_paths: OutputPaths) -> Iterator[Tracker | None]:
    """Yield a function that sends one record to the tracker `log_to`, or None if `log_to` is None.

    Raises:
        ConfigError: If `log_to` is unknown, or its package is not installed.
    """
    if log_to is None:
        yield None
        return
    tracker_factories = {"tensorboard": _create_tensorboard_tracker, "wandb": _create_wandb_tracker}
    if log_to not in tracker_factories:
        raise ConfigError(f"`log_to` must be one of {', '.join(tracker_factories)}, not {log_to!r}.")
    require_packages(f"--log-to {log_to}", log_to)
    log_record, close_tracker = tracker_factories[log_to](output_paths)
    try:
        yield lambda record: log_record(_flatten_record(record))
    finally:
        close_tracker()


def _create_tensorboard_tracker(output_paths: OutputPaths) -> tuple[Tracker, Callable[[], None]]:
    from torch.utils.tensorboard import SummaryWriter

    writer = SummaryWriter(str(output_paths.get_sibling_path("tensorboard")))

    def log_record(record: MetricsRecord) -> None:
        for name in record.keys() - {"step"}:
            writer.add_scalar(name, record[name], record["step"])

    return log_record, writer.close


def _create_wandb_tracker(output_paths: OutputPaths) -> tuple[Tracker, Callable[[], None]]:
    import wandb

    run = wandb.init(project="eagle-swap", name=output_paths.tower.stem, dir=output_paths.tower.parent)
    return lambda record: run.log(record, step=record["step"]), run.finish


def _flatten_record(record: MetricsRecord) -> MetricsRecord:
    """Return the numeric values of `record`, with the validation scores under `validation/NAME`."""
    scores = {f"validation/{name}": score for name, score in record.get("validation", {}).items()}
    return {name: value for name, value in {**record, **scores}.items() if isinstance(value, (int, float))}
