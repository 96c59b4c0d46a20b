"""The result of a suite: each host's evaluations and its verdict, as attributes, JSON and HTML."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...errors import DataError
from ...utils import check_format_version, read_json_object, summarize_exception
from ..metrics.verdict import BETTER, NO_MEASURABLE_CHANGE, WORSE
from .evaluation import Evaluation, render_html
from .overall_verdict import OverallVerdict, decide_overall_verdict

SUITE_FILE_NAME = "suite.json"
_FORMAT_VERSION = 1
_VERDICTS_FROM_WORST = (WORSE, None, NO_MEASURABLE_CHANGE, BETTER)


@dataclass
class HostReport:
    """One host's results on every benchmark of a suite.

    Attributes:
        name: The host's name in the suite.
        benchmarks: Each benchmark's evaluation, by its name in the suite. All have the same towers.
        caveats: Sentences that restrict the verdict, such as that of a limited run.
        config_digest: A hash of the host's and the benchmarks' entries in the suite.
    """

    name: str
    benchmarks: dict[str, Evaluation]
    caveats: list[str] = field(default_factory=list)
    config_digest: str = ""

    def list_tower_comparisons(self) -> list[dict[str, Evaluation]]:
        """Return, for each tower or group of seeds, its comparison on each benchmark."""
        columns = [evaluation.list_pooled_comparisons() for evaluation in self.benchmarks.values()]
        return [dict(zip(self.benchmarks, row)) for row in zip(*columns)]

    @property
    def tower_verdicts(self) -> dict[str, OverallVerdict]:
        """The verdict over all benchmarks of each tower or group of seeds, by its label."""
        return {
            first.protocol["label"]: decide_overall_verdict(comparisons)
            for comparisons in self.list_tower_comparisons()
            if (first := next(iter(comparisons.values()))).after is not None
        }

    @property
    def verdict(self) -> str | None:
        """The worst of `tower_verdicts`. The best of several would be optimistically biased."""
        verdicts = (overall.verdict for overall in self.tower_verdicts.values())
        return min(verdicts, key=_VERDICTS_FROM_WORST.index, default=None)

    @property
    def summary(self) -> str:
        """Each tower's verdict with its evidence, then `caveats`."""
        sentences = [f"With {label}: {overall.summary}" for label, overall in self.tower_verdicts.items()]
        for caveat in self.caveats:  # a benchmark's own summary may have it too
            sentences = [sentence.replace(f" {caveat}", "") for sentence in sentences]
        return " ".join([*(sentences or ["No tower was given, so there is nothing to compare."]), *self.caveats])

    def to_dict(self) -> dict[str, Any]:
        """Return the entry of `hosts` in `suite.json`."""
        return {
            "name": self.name,
            "verdict": self.verdict,
            "summary": self.summary,
            "towers": [
                {"label": label, "verdict": overall.verdict, "summary": overall.summary}
                for label, overall in self.tower_verdicts.items()
            ],
            "caveats": list(self.caveats),
            "config_digest": self.config_digest,
            "benchmarks": {name: evaluation.as_dict() for name, evaluation in self.benchmarks.items()},
        }

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> HostReport:
        """Invert `to_dict`."""
        benchmarks = {name: Evaluation.from_dict(result) for name, result in values["benchmarks"].items()}
        return cls(str(values["name"]), benchmarks, list(values["caveats"]), values["config_digest"])

    def _repr_html_(self) -> str:
        """Show the result as tables in a notebook."""
        return render_html(self.benchmarks, f"{self.name}: {self.verdict or 'no verdict'}. {self.summary}")


@dataclass
class SuiteReport:
    """The result of `run_suite`.

    Attributes:
        hosts: The result of each complete host, by its name, in the order of the suite.
        pending: The names of the suite's other hosts.
    """

    hosts: dict[str, HostReport]
    pending: list[str] = field(default_factory=list)

    def as_dict(self) -> dict[str, Any]:
        """Return the content of `suite.json`."""
        hosts = [host.to_dict() for host in self.hosts.values()]
        return {"format": _FORMAT_VERSION, "hosts": hosts, "pending": list(self.pending)}

    def _repr_html_(self) -> str:
        """Show the result as tables in a notebook."""
        return "\n".join(host._repr_html_() for host in self.hosts.values())


def read_suite_report(path: Path) -> SuiteReport:
    """Read a `suite.json`.

    Raises:
        DataError: If the file is malformed, or has a later format version.
    """
    content = read_json_object(path)
    check_format_version(path, content.get("format"), _FORMAT_VERSION)
    try:
        hosts = list(map(HostReport.from_dict, content["hosts"]))
        return SuiteReport({host.name: host for host in hosts}, list(map(str, content["pending"])))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise DataError(
            f"{path} is not the result of a suite ({summarize_exception(error)}). Restore it, or pass another path."
        ) from error
