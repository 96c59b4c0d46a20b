import subprocess
import sys

import pytest

from helpers.cli import run_command, run_json_command


@pytest.fixture
def arguments(get_model_directory, coco_path, tmp_path):
    return ["train", "--base", get_model_directory("clip"), "--data", coco_path, "--out", tmp_path / "eagle.pt"]


def test_train_applies_set_to_the_default_recipe(arguments):
    plan = run_json_command(*arguments, "--dry-run", "--set", "batch=7", "--set=Blocks = all", "--set", "epochs=2e0")
    assert (plan["batch"], plan["first_block"], plan["steps"]) == (7, 0, 10)


def test_train_announces_its_measurement_and_describes_a_short_schedule(arguments):
    log = run_command(*arguments, "--dry-run", "--steps", "1", "--set", "batch=1").stderr
    assert log.index("Measuring the time per image") < log.index("Plan")
    assert "1 step of 1 image (0.029 epochs)" in log


@pytest.mark.parametrize(
    ("extra_arguments", "exit_code", "message"),
    [
        (["--set", "rate"], 2, "expected KEY=VALUE"),
        (["--set", "rate=[1"], 2, "the value of `rate` is not valid YAML"),
        (["--set", "rate=1", "--set", "rate=2"], 2, "`rate` is set more than once"),
        (["--set", "warmup-steps=1", "--set", "warmup_steps=2"], 1, "`warmup_steps` is set more than once"),
        (["--set", "lr=1e-3"], 1, "--set lr: There is no setting 'lr'. Did you mean rate?"),
        (["--set", "mirror=2"], 1, "--set mirror: `mirror` must be true or false"),
        (["--set", "batch=1.5"], 1, "--set batch: `batch` must be an integer"),
        (["--set", "extends=paper"], 1, "with --recipe"),
        (["--set", "seed=1", "--seed", "2"], 1, "--seed is 2, but --set seed is 1"),
    ],
)
def test_train_names_the_key_of_an_invalid_set(arguments, extra_arguments, exit_code, message):
    assert message in run_command(*arguments, *extra_arguments, exit_code=exit_code).output


@pytest.mark.parametrize(("data", "expected"), [("missing.json", "no such file"), (".", "Reading .")])
def test_train_prints_an_error_or_progress_before_importing_torch(tmp_path, data, expected):
    script = "import sys; sys.modules['torch'] = None; from eagle_swap.cli import main; main()"
    command = [sys.executable, "-c", script, "train", "--base", "b", "--data", data, "--out", tmp_path / "eagle.pt"]
    assert expected in subprocess.run(command, capture_output=True, text=True).stderr.splitlines()[0]
