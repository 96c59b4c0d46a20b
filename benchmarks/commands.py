"""Times each command and its Python call, on a small input and on one of ten times the typical size.

    python benchmarks/commands.py [--only "eval pope" train] [--sizes small] [--first-output] [--json]

The inputs are generated and the models are tiny, so this measures eagle-swap's overhead around a model. A command is
timed end to end in a new process. A call is timed after a warm-up call on the small input, so imports are excluded.
With `--first-output`, each command is timed only until it prints its first character.
"""

from __future__ import annotations

import argparse
import pickle
import pkgutil
import shutil
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from subprocess import PIPE, STDOUT, Popen
from typing import Any

from common import build_environment, create_parser, print_results, run_process, time_call

# The multiple of the typical input size, and the number of tower blocks.
SIZES = {"small": (0.1, 2), "large": (10, 40)}
JOBS_FILE_NAME = "jobs.pkl"


def write_jobs(directory: Path, sizes: Sequence[str]) -> None:
    """Write the inputs, and the jobs as plain dicts that can be loaded without importing `command_jobs`."""
    import command_jobs

    command_jobs.write_tiny_models(directory)
    job_records = []
    for size in sizes:
        scale, block_count = SIZES[size]
        jobs = command_jobs.write_tower_jobs(directory / size, block_count)
        jobs += command_jobs.write_data_jobs(directory, directory / size, scale)
        job_records += [{**job._asdict(), "size": size, "arguments": job.build_arguments()} for job in jobs]
    (directory / JOBS_FILE_NAME).write_bytes(pickle.dumps(job_records))


def load_jobs(directory: Path, names: Sequence[str] | None) -> list[dict[str, Any]]:
    """Return the jobs in `names`, or all jobs. Exits if a name is unknown."""
    jobs = pickle.loads((directory / JOBS_FILE_NAME).read_bytes())
    known_names = list(dict.fromkeys(job["name"] for job in jobs))
    if unknown_names := sorted(set(names or ()) - set(known_names)):
        raise SystemExit(f"--only expects names among {known_names}, but got {unknown_names}.")
    return [job for job in jobs if not names or job["name"] in names]


def measure_jobs(directory: Path, jobs: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Time all commands before any call, because a child's peak memory starts at that of its parent."""
    results: dict[str, Any] = {job["name"]: {"typical_size": job["typical_size"]} for job in jobs}
    for job in jobs:
        process = run_process([sys.executable, "-m", "eagle_swap", *job["arguments"]])
        results[job["name"]][job["size"]] = {"command_s": process.seconds, "peak_gb": process.peak_gb}
        shutil.rmtree(directory / job["size"] / "out", ignore_errors=True)
    warmup_jobs = [job for job in jobs if job["size"] == jobs[0]["size"]]
    for job in [*warmup_jobs, *jobs]:
        function = pkgutil.resolve_name(f"eagle_swap.{job['function_name']}")
        results[job["name"]][job["size"]]["call_s"] = time_call(function, **job["options"])[0]
        shutil.rmtree(directory / job["size"] / "out", ignore_errors=True)
    return results


def measure_first_output(job: dict[str, Any]) -> float:
    """Return the seconds until the command of `job` writes to its standard output or error."""
    command = [sys.executable, "-m", "eagle_swap", *job["arguments"]]
    start_time = time.perf_counter()
    with Popen(command, stdout=PIPE, stderr=STDOUT, env=build_environment()) as process:
        process.stdout.read(1)
        seconds = time.perf_counter() - start_time
        process.kill()
    return seconds


def main(arguments: Sequence[str] | None = None) -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--only", nargs="+", metavar="COMMAND")
    parser.add_argument("--sizes", nargs="+", choices=list(SIZES), default=list(SIZES))
    parser.add_argument("--first-output", action="store_true")
    parser.add_argument("--write", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    sizes = [size for size in SIZES if size in options.sizes]
    if options.write:
        write_jobs(options.write, sizes)
        return
    with tempfile.TemporaryDirectory() as temp_directory:
        run_process([sys.executable, __file__, "--write", temp_directory, "--sizes", *sizes])
        directory = Path(temp_directory)
        jobs = load_jobs(directory, options.only)
        if options.first_output:
            print_results({f"{job['name']}, {job['size']}": measure_first_output(job) for job in jobs}, options.json)
        else:
            print_results(measure_jobs(directory, jobs), options.json)


if __name__ == "__main__":
    main()
