"""Runs the checks that need a GPU, in order of importance, offline and within a time limit.

    python benchmarks/gpu_checks.py [--out DIR] [--seconds 540] [--only guided pope-llava] [--list]

  1. guided   The default recipe on LLaVA-1.5-7B and InstructBLIP-7B, with all memory and with a 24 GB limit.
  2. tests    The test suite on CUDA.
  3. train    The paper's recipe on CLIP L/14-336 and EVA01-g-14, with a profile, beside the compiled baseline.
     baseline The default recipe beside the same losses written the usual way on transformers.
  4. pope     POPE and captions, beside `generate` at its best batch size.
  5. retrain  LLaVA's second stage. With `--legacy-python`, also beside LLaVA's train.py on a small model.
     swap     The swap and its undo on an fp16 host that is partly offloaded.

Each check runs in a separate process with a timeout. Its result is printed and appended to `DIR/results.jsonl` when it
ends, and its output goes to `DIR/checks.log`. Checks for which no time remains are reported as skipped. The exit code
is 0 only if every selected check passed. On a CPU the checks are small, and the memory limit is omitted.
"""

from __future__ import annotations

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from common import BENCHMARK_DIRECTORY, HAS_GPU, REPOSITORY_ROOT, build_environment

HOST_NAMES = ("llava", "instructblip")
# After SIGINT, pytest needs this long to print the failures so far.
INTERRUPT_GRACE_SECONDS = 5
MIN_CHECK_SECONDS = 15
OUTPUT_TAIL_LENGTH = 1200
_OFFLINE_ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}


class Check(NamedTuple):
    """A run of this Python interpreter with `arguments`, which is killed after `timeout` seconds."""

    name: str
    arguments: Sequence[str]
    timeout: float
    thread_count: int | None = None


def build_script_check(name: str, command: str, timeout: float, *extra_arguments: str) -> Check:
    """Return the check for `command`, which is a script in this directory and its options."""
    script_name, *options = command.split()
    return Check(name, [str(BENCHMARK_DIRECTORY / script_name), *options, *extra_arguments, "--json"], timeout)


def build_checks(has_gpu: bool, legacy_python: str | None = None) -> list[Check]:
    """Return all checks in order of importance."""
    if has_gpu:
        guided_options = "--batch 16 --steps 3"
        test_options = "--numprocesses 8"
        train_options = "--trainers best --steps 6"
        pope_options = "--count 300 --captions 48"
        retrain_options = "--batch 16 --steps 4"
    else:
        guided_options = "--batch 2 --steps 2"
        test_options = "tests/gpu tests/unit/runtime"
        train_options = "--trainers baseline --steps 3 --batch 2 --depth 0.03"
        pope_options = "--count 24 --captions 2"
        retrain_options = "--batch 2 --steps 1"
    checks = []
    for host_name in HOST_NAMES:
        command = f"guided.py --hosts {host_name} {guided_options} --no-baseline"
        checks.append(build_script_check(f"guided-{host_name}", command, 120))
        if has_gpu:
            checks.append(build_script_check(f"guided-{host_name}-24gb", f"{command} --gpu-memory 24", 120))
    checks.append(Check("tests", f"-m pytest -q --tb=short {test_options}".split(), 240, thread_count=2))
    for tower_name in ("clip-l", "eva-g"):
        command = f"train.py --towers {tower_name} --profile {train_options}"
        checks.append(build_script_check(f"train-{tower_name}", command, 300))
    for host_name in HOST_NAMES:
        command = f"guided.py --hosts {host_name} --batch {8 if has_gpu else 2} --steps 3"
        checks.append(build_script_check(f"baseline-guided-{host_name}", command, 180))
    for host_name in HOST_NAMES:
        checks.append(build_script_check(f"pope-{host_name}", f"pope.py --hosts {host_name} {pope_options}", 120))
    checks.append(build_script_check("retrain", f"retrain.py --full-size {retrain_options}", 120))
    if legacy_python:
        command = f"retrain.py {retrain_options} --legacy-python"
        checks.append(build_script_check("retrain-baseline", command, 240, os.path.abspath(legacy_python)))
    checks.append(build_script_check("swap", "swap.py live", 120))
    return checks


def select_checks(checks: Sequence[Check], selectors: Sequence[str]) -> list[Check]:
    """Return the checks that `selectors` name: by their full name, or by its first word, such as `guided`.

    Raises:
        ValueError: If a selector matches no check.
    """
    selectors_by_name = {check.name: {check.name, check.name.split("-")[0]} for check in checks}
    unknown_selectors = set(selectors).difference(*selectors_by_name.values())
    if unknown_selectors:
        raise ValueError(
            f"--only expects names among {', '.join(selectors_by_name)}, or their first words, but got "
            f"{', '.join(sorted(unknown_selectors))}."
        )
    return [check for check in checks if selectors_by_name[check.name].intersection(selectors)]


def stop_process_group(process: subprocess.Popen[bytes]) -> None:
    """Interrupt `process` and its children, and kill those that remain after `INTERRUPT_GRACE_SECONDS`."""
    with suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGINT)
        process.wait(INTERRUPT_GRACE_SECONDS)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def run_check(check: Check, timeout: float, log_path: Path) -> dict[str, Any]:
    """Run `check` for at most `timeout` seconds, append its output to `log_path`, and return its record."""
    start_time = time.monotonic()
    with tempfile.TemporaryDirectory() as temp_directory, open(log_path, "a+b", buffering=0) as log_file:
        log_file.write(f"\n==== {check.name}: python {' '.join(check.arguments)}\n".encode())
        output_offset = log_file.tell()
        environment = build_environment(**_OFFLINE_ENVIRONMENT, TMPDIR=temp_directory)
        if check.thread_count:
            environment["OMP_NUM_THREADS"] = str(check.thread_count)
        process = subprocess.Popen(
            [sys.executable, *check.arguments],
            stdin=subprocess.DEVNULL,
            stdout=log_file,
            stderr=log_file,
            cwd=REPOSITORY_ROOT,
            env=environment,
            start_new_session=True,
        )
        try:
            status = "passed" if process.wait(timeout) == 0 else "failed"
        except subprocess.TimeoutExpired:
            status = "timeout"
        finally:
            stop_process_group(process)
        log_file.seek(output_offset)
        output = log_file.read().decode(errors="replace").strip()
    record = {"check": check.name, "status": status, "seconds": round(time.monotonic() - start_time, 1)}
    if status != "passed":
        return {**record, "exit_code": process.returncode, "output_tail": output[-OUTPUT_TAIL_LENGTH:]}
    return {**record, "result": parse_result(output)}


def parse_result(output: str) -> Any:
    """Return the object that `print_results` wrote to `output`, or else the last line, such as pytest's summary."""
    result_offset = output.rfind('{"hardware"')
    if result_offset < 0:
        return output.rpartition("\n")[2]
    return json.JSONDecoder().raw_decode(output, result_offset)[0]


def run_checks(checks: Sequence[Check], time_limit: float, output_directory: Path) -> bool:
    """Run `checks` within `time_limit` seconds, report each when it ends, and return whether all passed."""
    deadline = time.monotonic() + time_limit - INTERRUPT_GRACE_SECONDS
    output_directory.mkdir(parents=True, exist_ok=True)
    statuses = []
    for check in checks:
        remaining_seconds = deadline - time.monotonic()
        if remaining_seconds < MIN_CHECK_SECONDS:
            record = {"check": check.name, "status": "skipped", "reason": f"--seconds {time_limit:g} is used up"}
        else:
            record = run_check(check, min(check.timeout, remaining_seconds), output_directory / "checks.log")
        with open(output_directory / "results.jsonl", "a") as results_file:
            print(json.dumps(record), file=results_file)
        print(json.dumps(record), flush=True)
        statuses.append(record["status"])
    return all(status == "passed" for status in statuses)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, help="the output directory [default: a new temporary directory]")
    parser.add_argument("--seconds", type=float, default=540, help="the time limit for all checks [default: 540]")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="names of checks, or their first words")
    parser.add_argument("--legacy-python", help="the interpreter of an environment that has the llava package")
    parser.add_argument("--list", action="store_true", help="print each check's timeout and command, and exit")
    options = parser.parse_args(arguments)
    checks = build_checks(HAS_GPU, options.legacy_python)
    try:
        checks = select_checks(checks, options.only) if options.only else checks
    except ValueError as error:
        parser.error(str(error))
    if options.list:
        for check in checks:
            print(f"{check.name} ({check.timeout:g} s): python {' '.join(check.arguments)}")
        return 0
    output_directory = options.out or Path(tempfile.mkdtemp(prefix="gpu-checks-"))
    device_description = "a GPU" if HAS_GPU else "the CPU at a small size, since no GPU is available"
    print(f"Running on {device_description}. Writing to {output_directory}.", file=sys.stderr)
    return 0 if run_checks(checks, options.seconds, output_directory) else 1


if __name__ == "__main__":
    # Each check has its own session, so SIGTERM must raise here for `run_check` to stop it.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())
