"""`run_suite`. It reads the suite and its benchmarks before it imports torch, so that input errors appear at once."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from ..errors import ConfigError
from ..files import check_output_available, remove_stale_temp_paths
from ..utils import PathLike, logger
from .reporting.suite_report import SUITE_FILE_NAME, SuiteReport, read_suite_report
from .suite_config import HostEntry, SuiteConfig, SuiteInput, prefix_errors, read_suite_config, resolve_location
from .tasks.base import GenerationTask
from .tasks.builders import build_task


def run_suite(
    suite: SuiteInput,
    out: PathLike | None = None,
    *,
    hosts: str | Sequence[str] | None = None,
    limit: int | None = None,
    bits: int | None = None,
    device: str | None = None,
    precision: str | None = None,
) -> SuiteReport:
    """Evaluate each host of a suite with each of its towers on each benchmark.

    Every input is checked before the first host is loaded. Each host is loaded once, and generates each answer with
    its original tower once.

    Args:
        suite: A suite file, or a mapping with the same content.
        out: A directory for the answers, the reports and `suite.json`. An interrupted run resumes in it.
        hosts: The names of the hosts to run. Defaults to all. The results of the others in `out` are kept.
        limit: Overrides each benchmark's `limit`, the maximum number of items.
        bits: Overrides each host's `bits`.
        device: A torch device, or `auto` to shard each host over all GPUs. Defaults to a GPU if there is one.
        precision: Overrides each host's `precision`.

    Returns:
        Each host's evaluations and verdict.

    Raises:
        ConfigError: If the suite is invalid, or `out` holds the answers of a different run.
        DataError: If an input file is missing or malformed.
        IncompatibleTowerError: If a tower cannot be swapped into one of its hosts.
        OutputError: If `out` holds other files than those of a suite, or cannot be written.
    """
    config = _apply_overrides(read_suite_config(suite), limit, bits, precision)
    selected_hosts = [_resolve_locations(host, config.base_directory) for host in _select_hosts(config, hosts)]
    output_directory = None if out is None else Path(out)

    def check_output() -> None:
        if output_directory is not None:
            _check_output_directory(output_directory)

    check_output()
    logger.info(f"Checking the suite (hosts: {len(selected_hosts)}, benchmarks: {len(config.benchmarks)})")
    tasks = {}
    for entry in config.benchmarks:
        with prefix_errors(f"Benchmark {entry.name!r}"):
            task = build_task(entry.benchmark, entry.options, limit=entry.limit, base_directory=config.base_directory)
            if not isinstance(task, GenerationTask):
                raise ConfigError(
                    f"{entry.benchmark} scores a tower's features and not a host's answers, so it cannot enter a "
                    f"host's verdict. Run `eagle-swap eval {entry.benchmark}`, and pass its --out to `table` too."
                )
            tasks[entry.name] = task
    from .loading import open_evaluation_runtime
    from .suite_run import SuiteRun

    with open_evaluation_runtime(device, precision, output_directory, check_output) as (context, local_device):
        return SuiteRun(config, tasks, output_directory, local_device, context).evaluate_hosts(selected_hosts)


def _apply_overrides(config: SuiteConfig, limit: int | None, bits: int | None, precision: str | None) -> SuiteConfig:
    overrides = {key: value for key, value in (("bits", bits), ("precision", precision)) if value is not None}
    return config._replace(
        hosts=[host._replace(options={**host.options, **overrides}) for host in config.hosts],
        benchmarks=[entry if limit is None else entry._replace(limit=limit) for entry in config.benchmarks],
    )


def _select_hosts(config: SuiteConfig, names: str | Sequence[str] | None) -> list[HostEntry]:
    requested_names = [names] if isinstance(names, str) else list(names or ())
    known_names = [host.name for host in config.hosts]
    for name in requested_names:
        if name not in known_names:
            raise ConfigError(f"The suite has no host {name!r}. Choose among: {', '.join(known_names)}.")
    return [host for host in config.hosts if not requested_names or host.name in requested_names]


def _resolve_locations(host: HostEntry, base_directory: Path) -> HostEntry:
    with prefix_errors(f"Host {host.name!r}"):
        towers = [
            tower._replace(
                locations=[resolve_location(name, base_directory, is_tower=True) for name in tower.locations]
            )
            for tower in host.towers
        ]
        options = dict(host.options)
        if "model_base" in options:
            options["model_base"] = resolve_location(options["model_base"], base_directory)
        return HostEntry(host.name, resolve_location(host.model, base_directory), towers, options)


def _check_output_directory(output_directory: Path) -> None:
    """Raise an `EagleError` unless `output_directory` does not exist, is empty, or belongs to an earlier suite."""
    report_path = output_directory / SUITE_FILE_NAME
    if report_path.is_file():
        read_suite_report(report_path)
    else:
        remove_stale_temp_paths(report_path)
        check_output_available(output_directory, is_directory=True)
