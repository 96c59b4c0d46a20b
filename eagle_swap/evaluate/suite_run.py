"""Checks the hosts and towers of a suite, then loads one host at a time and runs every benchmark on it."""

from __future__ import annotations

import gc
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..errors import ConfigError, IncompatibleTowerError
from ..files import write_text
from ..runtime import DeviceConfig, DistributedContext
from ..utils import format_truncated_list, logger
from .candidates import BlendWeights, CandidateTower, open_candidates
from .generation_run import check_task_images, run_on_host
from .host_evaluator import GenerationOptions, HostEvaluator
from .loading import check_host, load_host_evaluator
from .prediction_store import check_output_directory
from .reporting.evaluation import Evaluation
from .reporting.suite_report import SUITE_FILE_NAME, HostReport, SuiteReport, read_suite_report
from .seed_groups import describe_training, find_seed_groups, get_training_seed
from .suite_config import HostEntry, SuiteConfig, TowerEntry, prefix_errors
from .tasks.base import GenerationTask

_CHECK_OPTIONS = ("force", "codebase", "model_base", "bits")
_MAX_FILE_NAME_LENGTH = 60


class _CheckedHost(NamedTuple):
    """A host, and the arguments of `load_host_evaluator` with which it passed `check_host`."""

    entry: HostEntry
    candidates: list[CandidateTower]
    generation_options: GenerationOptions
    loading_options: dict[str, Any]


@dataclass(frozen=True)
class SuiteRun:
    """One call of `run_suite`, which holds the lock on `output_directory`.

    Attributes:
        config: The complete suite.
        tasks: The task of each of its benchmarks, by name.
        output_directory: Gets `suite.json`, and one directory per host and benchmark. With None, nothing is written.
        device: This process's value of `--device`.
        distributed_context: The processes among which the images are sharded.
    """

    config: SuiteConfig
    tasks: Mapping[str, GenerationTask]
    output_directory: Path | None
    device: str | None
    distributed_context: DistributedContext

    def evaluate_hosts(self, hosts: Sequence[HostEntry]) -> SuiteReport:
        """Check all of `hosts`, whose locations are resolved, then evaluate each. Saves the report after each."""
        for benchmark in self.config.benchmarks:
            with prefix_errors(f"Benchmark {benchmark.name!r}"):
                GenerationOptions(**benchmark.generation_options)  # validates the values
                check_task_images(self.tasks[benchmark.name], self.distributed_context)
        checked_hosts = list(map(self._check_host, hosts))
        host_reports = self.distributed_context.run_on_main_process(partial(self._prepare_output, hosts))
        for host in checked_hosts:
            with prefix_errors(f"Host {host.entry.name!r}"):
                host_reports[host.entry.name] = self._evaluate_host(host)
            gc.collect()  # the next host needs this one's memory
            torch.cuda.empty_cache()
            self.distributed_context.run_on_main_process(partial(self._save_report, host_reports))
        return self._build_report(host_reports)

    def _check_host(self, host: HostEntry) -> _CheckedHost:
        generation_names = [field.name for field in fields(GenerationOptions) if field.name in host.options]
        loading_options = {name: host.options[name] for name in _CHECK_OPTIONS if name in host.options}
        blends = host.options.get("blend", 1.0)
        with prefix_errors(f"Host {host.name!r}"):
            options = GenerationOptions(**{name: host.options[name] for name in generation_names})
            DeviceConfig.from_options(self.device, host.options.get("precision"))  # validates the precision
            candidates = [candidate for tower in host.towers for candidate in _open_tower_entry(tower, blends)]
            _check_distinct_keys(candidates or open_candidates(None, blends))
            try:
                check_host(host.model, candidates, options, **loading_options)
            except IncompatibleTowerError as error:
                raise IncompatibleTowerError(f"{error} A host's own `towers` can select those that suit it.") from error
        return _CheckedHost(host, candidates, options, loading_options)

    def _prepare_output(self, hosts: Sequence[HostEntry]) -> dict[str, HostReport]:
        """Mark the output directory as a suite's, and return the saved results of unchanged hosts not in `hosts`."""
        if self.output_directory is None:
            return {}
        for host in hosts:
            for name in self.tasks:
                check_output_directory(_get_run_directory(self.output_directory, host.name, name))
        path = self.output_directory / SUITE_FILE_NAME
        if not path.exists():
            self._save_report({})
        saved_reports = read_suite_report(path).hosts
        other_names = {host.name for host in self.config.hosts} - {host.name for host in hosts}
        return {
            name: report
            for name, report in saved_reports.items()
            if name in other_names and report.config_digest == self._hash_config(name)
        }

    def _evaluate_host(self, host: _CheckedHost) -> HostReport:
        name = host.entry.name
        evaluator = load_host_evaluator(
            host.entry.model,
            host.candidates,
            host.generation_options,
            **host.loading_options,
            device=self.device,
            precision=host.entry.options.get("precision"),
            distributed_context=self.distributed_context,
        )
        evaluations = {}
        for benchmark in self.config.benchmarks:
            logger.info(f"Running {benchmark.name} on {name}")
            task_evaluator = copy(evaluator)
            task_evaluator.options = replace(evaluator.options, **benchmark.generation_options)
            directory = self.output_directory and _get_run_directory(self.output_directory, name, benchmark.name)
            evaluations[benchmark.name] = run_on_host(task_evaluator, self.tasks[benchmark.name], directory)
        return HostReport(name, evaluations, _list_caveats(evaluator, evaluations), self._hash_config(name))

    def _build_report(self, host_reports: Mapping[str, HostReport]) -> SuiteReport:
        names = [host.name for host in self.config.hosts]
        hosts = {name: host_reports[name] for name in names if name in host_reports}
        return SuiteReport(hosts, [name for name in names if name not in hosts])

    def _save_report(self, host_reports: Mapping[str, HostReport]) -> None:
        if self.output_directory is not None:
            text = json.dumps(self._build_report(host_reports).as_dict(), indent=2, allow_nan=False)
            write_text(self.output_directory / SUITE_FILE_NAME, text + "\n", replace=True)

    def _hash_config(self, host_name: str) -> str:
        """Omit `bits` and `precision`, which the command line may set for one host, and which each result records."""
        host = next(host for host in self.config.hosts if host.name == host_name)
        options = {key: value for key, value in host.options.items() if key not in ("bits", "precision")}
        entries = [host._replace(options=options), self.config.benchmarks]
        return _hash_text(json.dumps(entries, sort_keys=True, default=str))


def _open_tower_entry(entry: TowerEntry, blends: BlendWeights) -> list[CandidateTower]:
    """Return the entry's candidates. Their keys derive from its name, so that other entries can be added or removed."""
    if len(entry.locations) > 1:
        _check_seed_group(entry.name, open_candidates(entry.locations))
    candidates = []
    for candidate in open_candidates(entry.locations, blends):
        name = entry.name if len(entry.locations) == 1 else f"{entry.name}, seed {get_training_seed(candidate)}"
        named_candidate = candidate._replace(tower=replace(candidate.tower, name=name))
        candidates.append(named_candidate._replace(key=f"after-{_encode_file_name(named_candidate.label)}"))
    return candidates


def _check_seed_group(name: str, candidates: Sequence[CandidateTower]) -> None:
    if find_seed_groups(candidates) == [list(range(len(candidates)))]:
        return
    seeds = list(map(get_training_seed, candidates))
    settings = list(map(describe_training, candidates))
    reason = f"their recorded seeds are {seeds}"
    if None not in seeds and len(set(seeds)) == len(seeds):
        keys = dict.fromkeys(key for values in settings for key in values)
        differing_keys = [key for key in keys if any(values.get(key) != settings[0].get(key) for values in settings)]
        reason = f"they differ in {format_truncated_list(differing_keys)}"
    raise ConfigError(
        f"The files of the tower {name!r} must differ only in their training seed, but {reason}. List them as "
        "separate towers."
    )


def _check_distinct_keys(candidates: Sequence[CandidateTower]) -> None:
    keys = [candidate.key for candidate in candidates]
    for candidate in candidates:
        if keys.count(candidate.key) > 1:
            raise ConfigError(f"{candidate.label} occurs more than once. List each tower and each `blend` once.")


def _list_caveats(evaluator: HostEvaluator, evaluations: Mapping[str, Evaluation]) -> list[str]:
    caveats = [evaluator.view_caveat] if evaluator.view_caveat else []
    if limited_names := [name for name, evaluation in evaluations.items() if "limit" in evaluation.protocol]:
        caveats.append(f"This is a limited run of {' and '.join(limited_names)}.")
    comparisons = (comparison for evaluation in evaluations.values() for comparison in evaluation.list_comparisons())
    if any(comparison.leakage_checked is False for comparison in comparisons):
        caveats.append("Leakage is unchecked: a tower has no record of its training images.")
    return caveats


def _get_run_directory(output_directory: Path, host_name: str, benchmark_name: str) -> Path:
    return output_directory / _encode_file_name(host_name) / _encode_file_name(benchmark_name)


def _encode_file_name(name: str) -> str:
    """Return `name` in lower case if that is a portable file name, and otherwise its safe characters and a hash."""
    file_name = re.sub(r"[^a-z0-9._-]+", "-", name.lower())[:_MAX_FILE_NAME_LENGTH].strip(".-")
    is_unchanged = file_name == name.lower() and file_name not in ("", SUITE_FILE_NAME)
    return file_name if is_unchanged else f"{file_name}-{_hash_text(name)[:6]}".lstrip("-")


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]
