"""Each command and function that takes a tower names the command that trains one, if the file does not exist."""

import re
import shlex
from pathlib import Path

import pytest

import eagle_swap
from eagle_swap.errors import DataError
from eagle_swap.evaluate import side_by_side
from helpers.cli import run_command
from helpers.hosts import BUILDERS
from helpers.llava_fixtures import format_options, write_retrain_inputs
from helpers.tiny_models import write_coco, write_pope

TRAIN_COMMAND_PATTERN = (
    r"eagle\.pt: there is no such file.* `eagle-swap (train --base \S+ --data DATASET --out \S*eagle\.pt)`"
)


@pytest.fixture(autouse=True)
def write_inputs(get_model_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("host").symlink_to(get_model_directory("llava"))
    write_pope(write_coco(tmp_path, 2)).rename("pope.jsonl")
    Path("suite.yaml").write_text(
        "hosts: [host]\ntowers: [eagle.pt]\nbenchmarks: {pope: {questions: pope.jsonl, images: images}}"
    )


@pytest.mark.parametrize(
    "command_line",
    [
        "--model host --vit eagle.pt",
        "--model host --vit eagle.pt#state_dict",
        "--model host --vit eagle.pt --image images/s0-0.jpg --prompt Describe",
        "inspect eagle.pt",
        "convert eagle.pt --to timm --out timm.pt",
        "push eagle.pt owner/name --dry-run",
        "eval pope --model host --vit eagle.pt --questions pope.jsonl --images images",
        "eval masks --base host --vit eagle.pt --data instances0.json",
        "eval suite suite.yaml --out results",
    ],
)
def test_command_names_train_command_when_tower_is_missing(command_line):
    assert re.search(TRAIN_COMMAND_PATTERN, run_command(*command_line.split(), exit_code=1).stderr)


def test_retrain_llava_names_train_command_when_tower_is_missing(tmp_path):
    options = {**write_retrain_inputs(tmp_path), "tower": "eagle.pt", "out": "retrained"}
    assert re.search(TRAIN_COMMAND_PATTERN, run_command("retrain-llava", *format_options(options), exit_code=1).stderr)


@pytest.mark.parametrize(
    "call_function",
    [
        lambda: eagle_swap.patch(BUILDERS["llava"]()[0], Path("eagle.pt")),
        lambda: eagle_swap.swapped(BUILDERS["llava"]()[0], "eagle.pt").__enter__(),
        lambda: eagle_swap.swap_on_disk("host", "eagle.pt"),
        lambda: side_by_side("host", "eagle.pt", "images/s0-0.jpg", "Describe"),
    ],
)
def test_function_names_train_command_when_tower_is_missing(call_function):
    with pytest.raises(DataError, match=TRAIN_COMMAND_PATTERN):
        call_function()


def test_swap_prints_valid_train_command_for_its_model_when_tower_is_missing(coco_path):
    message = run_command("--model", "host", "--vit", "eagle.pt", exit_code=1).stderr
    arguments = shlex.split(re.search(TRAIN_COMMAND_PATTERN, message)[1])
    arguments[arguments.index("DATASET")] = coco_path
    assert "Plan" in run_command(*arguments, "--dry-run", "--set", "batch=1").stderr


@pytest.mark.parametrize("arguments", [["relink", "missing"], ["--model", "missing", "--vit", "host"]])
def test_command_omits_train_command_when_model_is_missing(arguments):
    message = run_command(*arguments, exit_code=1).stderr
    assert "no such file" in message and "eagle-swap train" not in message
