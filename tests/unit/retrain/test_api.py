"""What `retrain_llava` checks before it trains, and the provenance of what it writes."""

import json
import os
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file

from eagle_swap import EagleError
from eagle_swap.cli import main
from eagle_swap.retrain import retrain_llava
from eagle_swap.swap import read_host_provenance
from eagle_swap.tower import PreprocessingConfig, Provenance, compute_fingerprint, open_tower, save_tower
from helpers import tiny_models
from helpers.cli import run_command
from helpers.llava_fixtures import RECORDS, build_record, format_options, write_retrain_inputs
from helpers.released_retraining import extract_released_run
from helpers.towers import find_differing_keys
from helpers.training import interrupt_retraining

CPU_OPTIONS = {"device": "cpu", "precision": "fp32"}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return {**write_retrain_inputs(tmp_path_factory.mktemp("components")), **CPU_OPTIONS}


def write_records(directory, extra_record):
    (directory / "records.json").write_text(json.dumps([*RECORDS, extra_record]))
    return directory / "records.json"


def write_tower_file(inputs, path, **fields):
    tuned_tower, parent = open_tower(inputs["tower"]), open_tower(inputs["tower"].with_name("tower"))
    preprocessing = PreprocessingConfig(32, "pad", (0.5,) * 3, (0.5,) * 3)
    provenance = Provenance(
        "parent", compute_fingerprint(parent.weights), tuned_tower.numerics, preprocessing, **fields
    )
    save_tower(path, tuned_tower.weights, tuned_tower.weights.architecture, provenance)
    return path


def load_vision_model(inputs):
    from transformers import AutoModel

    return AutoModel.from_pretrained(inputs["tower"])


@pytest.mark.parametrize(
    ("extra_records", "message"),
    [
        (build_record("ocr/gone.jpg", "<image>\nA?", "B"), r"(?s)--skip-missing.*ocr: 1 of 1"),
        (build_record("../records.json", "<image>\nA?", "B"), "records.json: the image cannot be read"),
        (build_record("s0-0.jpg", "No placeholder?", "B"), "index 4: .* exactly once"),
        (build_record(None, "<image>\nA?", "B"), "index 4: .* has no image"),
        (build_record(None, "Only a question"), "index 4: .* at least one answer"),
        (build_record(None, "A?", None), "index 4: .* not text"),
        ([], "index 4: it is not an object"),
    ],
)
def test_retrain_llava_names_invalid_record_before_writing(inputs, tmp_path, extra_records, message):
    (tmp_path / "records.json").write_text(json.dumps([*RECORDS, extra_records]))
    with pytest.raises(EagleError, match=message):
        retrain_llava(**{**inputs, "data": tmp_path / "records.json"}, out=tmp_path / "out")
    assert os.listdir(tmp_path) == ["records.json"]


def test_retrain_llava_drops_and_counts_records_without_gradient(inputs, tmp_path):
    extra_records = [build_record("gone.jpg", "<image>\nA?", "B"), build_record(None, "Why " * 99, "B")]
    extra_records.append(build_record("../records.json", "<image>\nA?", "B"))
    (tmp_path / "records.json").write_text(json.dumps(RECORDS + extra_records))
    options = {
        **inputs,
        "data": tmp_path / "records.json",
        "out": tmp_path / "out",
        "skip_missing": True,
        "dry_run": True,
    }
    assert retrain_llava(**options).dropped == {"missing photo": 1, "broken photo": 1, "every label masked": 1}
    with pytest.raises(EagleError, match="every label masked"):
        retrain_llava(**{**options, "max_length": 100})


def test_retrain_llava_rejects_incompatible_components(inputs, get_model_directory, tmp_path):
    unrelated_tower = tiny_models.save_model(
        tmp_path / "unrelated_tower", *[type(tower := load_vision_model(inputs))(tower.config), None]
    )
    for change, message in [
        ({"tower": get_model_directory("clip")}, "maps hidden size 16 to 32, but the tower .* has hidden size 32"),
        ({"tower": unrelated_tower}, "not tuned from the projector's tower"),
        ({"language_model": get_model_directory("llava")}, "would bring its own tower"),
    ]:
        with pytest.raises(EagleError, match=message):
            retrain_llava(**{**inputs, **change}, out=tmp_path / "out")


@pytest.mark.parametrize(("gpus", "accumulation"), [(8, "1"), (2, "4")])
def test_print_command_matches_llava_second_stage(inputs, tmp_path, gpus, accumulation):
    options = format_options({**inputs, "batch": 128, "max_length": 2048, "gpus": gpus, "out": tmp_path / "my out"})
    arguments = shlex.split(run_command("retrain-llava", *options, "--print-command").stdout)
    value_by_option = {name[2:]: value for name, value in zip(arguments, arguments[1:]) if name.startswith("--")}
    names = ("per_device_train_batch_size", "gradient_accumulation_steps", "learning_rate", "warmup_ratio", "bf16")
    assert [value_by_option[name] for name in names] == ["16", accumulation, "2e-05", "0.03", "True"]
    assert not find_differing_keys(
        dict(open_tower(value_by_option["vision_tower"]).weights), dict(open_tower(inputs["tower"]).weights)
    )
    assert Path(value_by_option["pretrain_mm_mlp_adapter"]).is_file() and Path(value_by_option["deepspeed"]).is_file()


@pytest.mark.parametrize(
    "extra_record",
    [
        {**build_record(None, "<video>What happens?", "Rain."), "video": "a.mp4"},
        {**build_record(None, "<image>\nWhat happens?", "Rain."), "video": ["0.jpg", "1.jpg"]},
        {**build_record(None, "What happens?", "Rain."), "Video_Path": "a.mp4"},
        {**build_record(None, "What differs?", "Nothing."), "images": ["a.jpg", "b.jpg"]},
        {**build_record("s0-0.jpg", "<image>\nWho speaks?", "A child."), "audio": "a.wav"},
        build_record(None, "Hello", "Hi", "What happens?\n<video>", "Rain."),
        build_record("s0-0.jpg", "<image><audio>Who speaks?", "A child."),
    ],
)
def test_retrain_llava_rejects_other_media_unless_skip_missing(inputs, tmp_path, extra_record):
    options = {**inputs, "data": write_records(tmp_path, extra_record), "out": tmp_path / "out", "dry_run": True}
    with pytest.raises(EagleError, match=r"index 4: .*--skip-missing"):
        retrain_llava(**options)
    result = retrain_llava(**options, skip_missing=True)
    assert (result.records, result.dropped) == (4, {"unsupported media": 1})


def test_retrain_llava_needs_force_for_rejected_tower_and_keeps_provenance(inputs, tmp_path):
    tower = write_tower_file(inputs, tmp_path / "last.pt", training={"accepted": False}, trained_on=frozenset({"17"}))
    options = {**inputs, "tower": tower}
    with pytest.raises(EagleError, match="rejected by `train`"):
        retrain_llava(**options, out=tmp_path / "out")
    out = retrain_llava(**options, out=tmp_path / "out", force=True).out
    assert read_host_provenance(out).trained_on == {"17"}
    with pytest.raises(EagleError, match="rejected by `train`"):
        retrain_llava(**{**options, "language_model": None, "projector": None}, model=out, out=tmp_path / "again")


def test_retrain_llava_scans_language_model_pickle(inputs, tmp_path):
    directory = shutil.copytree(
        inputs["language_model"], tmp_path / "language", ignore=shutil.ignore_patterns("model.*")
    )
    state = load_file(inputs["language_model"] / "model.safetensors")
    torch.save({**state, "extra": np.savetxt}, directory / "pytorch_model.bin")
    with pytest.raises(EagleError, match=r"numpy\.savetxt"):
        retrain_llava(**{**inputs, "language_model": directory}, out=tmp_path / "out", dry_run=True)


@pytest.mark.parametrize("codebase", ["original", "transformers"])
def test_retrain_llava_scans_checkpoint_on_resume(inputs, tmp_path, codebase):
    options = {**inputs, "out": tmp_path / "out"}
    retrain_llava(**options, print_command=True)
    directory = tmp_path / "out"
    if codebase == "transformers":
        directory = directory.rename(tmp_path / "out.checkpoints")
        metadata = json.loads((directory / "eagle_retrain.json").read_text())
        (directory / "eagle_retrain.json").write_text(json.dumps({**metadata, "codebase": codebase}))
    (directory / "checkpoint-1").mkdir()
    (directory / "checkpoint-1" / "whole").touch()
    torch.save({"state": np.savetxt}, directory / "checkpoint-1" / "optimizer.pt")
    with pytest.raises(EagleError, match=r"optimizer\.pt.*numpy\.savetxt"):
        retrain_llava(**options, codebase=codebase)


@pytest.mark.parametrize("option", ["--data", "--vit", "--language-model"])
def test_retrain_command_rejects_repeated_option(inputs, tmp_path, option):
    arguments = ["retrain-llava", option, "other", *format_options(inputs), "--out", str(tmp_path / "out"), "--dry-run"]
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code != 0 and option in result.output


def test_retrain_llava_keeps_other_media_only_in_a_run_that_included_them(tmp_path):
    options = extract_released_run("all-zero2", tmp_path)
    records = json.loads(options["data"].read_text())
    records[0]["video"] = "clip.mp4"  # release 0.1.0 ignored this field
    options["data"].write_text(json.dumps(records))
    result = retrain_llava(**options, dry_run=True)
    assert (result.records, result.dropped) == (4, {})

    options.update(out=tmp_path / "new", skip_missing=True)
    with interrupt_retraining(step=1), pytest.raises(KeyboardInterrupt):
        retrain_llava(**options)
    result = retrain_llava(**options, dry_run=True)
    assert (result.records, result.dropped) == (3, {"unsupported media": 1})


def test_retrain_llava_rejects_torch_that_transformers_disables(inputs, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.utils.is_torch_available", lambda: False)
    with pytest.raises(EagleError, match="Upgrade torch"):
        retrain_llava(**inputs, out=tmp_path / "out", dry_run=True)
