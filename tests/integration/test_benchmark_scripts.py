"""Runs the benchmark scripts at their smallest size, mostly in this process to avoid repeating the imports."""

import ast
import inspect
import json
import os
import pkgutil
import subprocess
import sys
from dataclasses import replace

import command_jobs
import data
import gpu_checks
import guided
import guided_baseline
import guided_eagle_swap
import harm
import host_free
import image_identity
import pope
import pytest
import retrain
import swap
import table6
import torch
import train
import train_eagle_swap
import transformers
from common import BENCHMARK_DIRECTORY, HAS_GPU
from guided_config import GuidedConfig
from train_config import TrainConfig

from helpers import tiny_models
from helpers.cli import run_json_command

requires_cpu = pytest.mark.skipif(HAS_GPU, reason="the script builds a 7B model or compiles on a GPU")


@pytest.fixture
def run_script(capsys, monkeypatch):
    """Return a function that calls a script's `main` with `--json` and parses the output."""
    # Some scripts change the cache directory and the thread count.
    monkeypatch.setenv("XDG_CACHE_HOME", os.environ["XDG_CACHE_HOME"])
    thread_count = torch.get_num_threads()

    def run_main(script, *arguments):
        script.main([*map(str, arguments), "--json"])
        return json.loads(capsys.readouterr().out.splitlines()[-1])

    yield run_main
    torch.set_num_threads(thread_count)


@pytest.fixture(scope="module")
def siglip_directory(tmp_path_factory):
    """A tiny SigLIP with the four blocks that table6.py trains."""
    model, processor = tiny_models.build_clip("Siglip")
    model.config.vision_config.num_hidden_layers = 4
    return tiny_models.save_model(tmp_path_factory.mktemp("siglip"), transformers.SiglipModel(model.config), processor)


@pytest.fixture(scope="module")
def scored_path(tmp_path_factory):
    """A COCO file with boxes that are large enough for host_free.py to crop, and more than one held-out class."""
    path = tiny_models.write_coco(
        tmp_path_factory.mktemp("test"), 12, [*tiny_models.CLASSES, "thing", "object"], (256, 160), 1
    )
    coco = json.loads(path.read_text())
    for annotation in coco["annotations"]:
        left, top, _, _, right, bottom, _, _ = annotation["segmentation"][0]
        annotation["bbox"] = [left, top, right - left, bottom - top]
    path.write_text(json.dumps(coco))
    return path


@pytest.mark.parametrize("path", sorted(BENCHMARK_DIRECTORY.glob("*.py")), ids=lambda path: path.name)
def test_script_imports_common_before_the_packages_of_the_checkout(path):
    module_names = [
        (node.module if isinstance(node, ast.ImportFrom) else node.names[0].name).split(".")[0]
        for node in ast.parse(path.read_text()).body
        if isinstance(node, (ast.Import, ast.ImportFrom))
    ]
    assert [name for name in module_names if name in ("common", "eagle_swap", "helpers")][:1] in ([], ["common"])


def test_script_starts_without_pythonpath(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    command = [sys.executable, BENCHMARK_DIRECTORY / "data.py", "--help"]
    assert "--masks" in subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)


@requires_cpu
@pytest.mark.parametrize(("host", "recipe_name"), [("llava", "grounded"), ("instructblip", "guided")])
def test_guided_trainers_have_equal_losses(coco_path, host, recipe_name):
    pytest.importorskip("galore_torch")
    config = GuidedConfig.from_json(GuidedConfig(host, str(coco_path), recipe_name, 2, 3).to_json())
    results, expected = guided_eagle_swap.measure_training(config), guided_baseline.measure_training(config)
    assert results["uses_host_processor"] and results["skipped_steps"] == 0
    assert results["losses"] == pytest.approx(expected["losses"], rel=1e-3)


def test_guided_exits_when_the_recipe_has_a_mask_loss(capsys):
    with pytest.raises(SystemExit):
        guided.main(["--recipe", "paper"])
    assert "no mask loss" in capsys.readouterr().err


@requires_cpu
def test_pope_answers_equal_the_baseline(run_script):
    results = run_script(pope, "--count", 6)
    for host_name in ("llava", "instructblip"):
        assert results[host_name]["questions"]["equal_answers_percent"] == {"1": 100, "6": 100}


@requires_cpu
def test_pope_times_captions_with_a_saved_host(run_script, tmp_path):
    questions_path = tiny_models.write_pope(tiny_models.write_coco(tmp_path, 1))
    model_directory = tiny_models.save_model(tmp_path / "host", *tiny_models.build_idefics3())
    results = run_script(
        pope, "--model", model_directory, "--questions", questions_path, "--images", tmp_path / "images",
        "--count", 1, "--captions", 1,
    )  # fmt: skip
    assert results[str(model_directory)]["captions"]["ratio_best"] > 0


@requires_cpu
def test_swap_restores_a_partly_offloaded_host(run_script):
    results = run_script(swap, "live")
    assert results["language_model_offloaded"]["undo_is_exact"]
    assert results["tower_offloaded"].startswith("rejected")


@requires_cpu
def test_retrain_reports_one_loss_per_step(run_script):
    assert len(run_script(retrain, "--full-size", "--batch", 1, "--steps", 2)["losses"]) == 2


@requires_cpu
def test_trainers_have_equal_losses(siglip_directory, coco_path):
    pytest.importorskip("galore_torch")
    import train_baseline

    config = TrainConfig("siglip", str(coco_path), 4, 3, siglip_name=str(siglip_directory), micro_batch_size=2)
    results = train_eagle_swap.measure_training(replace(config, profile=True))
    expected = train_baseline.measure_training(TrainConfig.from_json(config.to_json()))
    assert results["losses"] == pytest.approx(expected["losses"], rel=0.02)
    assert results["profile"]["percent_of_step"]


def test_train_exits_when_no_regular_step_would_be_timed(capsys):
    with pytest.raises(SystemExit):
        train.main(["--steps", "2"])
    assert "--steps must be at least 3" in capsys.readouterr().err


def test_harm_measures_a_shift_for_a_changed_tower(run_script, get_model_directory, get_tuned_tower_path, coco_path):
    model_options = ["--model", get_model_directory("llava"), "--vit", get_tuned_tower_path("llava")]
    results = run_script(harm, *model_options, "--photos", coco_path.with_name("images"), "--count", 3)
    assert set(results["synthetic_images"]["after"]) == {"accuracy", "reading", "color", "counting"}
    assert results["generic_prompts"]["kl_nats"] > 0


def test_table6_scores_every_recipe(run_script, siglip_directory, coco_path, scored_path):
    results = run_script(table6, "--base", siglip_directory, "--data", coco_path, "--test", scored_path, "--steps", 1)
    assert all("accuracy" in results[name] for name in ("original", *table6.LEARNING_RATES))


def test_host_free_scores_both_parts(run_script, siglip_directory, scored_path, tmp_path):
    class_names = [category["name"] for category in json.loads(scored_path.read_text())["categories"]]
    data_path = tiny_models.write_coco(tmp_path, 40, class_names)
    results = run_script(
        host_free, "--base", siglip_directory, "--data", data_path, "--test", scored_path, "--steps", 1
    )
    assert sum(group["crops"]["items"] for group in results["held-out"].values()) == 36
    assert results["pace"]["paper"]["items"] == 36


def test_data_loads_the_generated_index(tmp_path):
    data.write_open_images(tmp_path, mask_count=30, stored_image_count=1)
    assert min(data.measure_loading(tmp_path, 1)["images_per_s"].values()) > 0


def test_image_identity_runs_each_measurement(run_script, coco_path):
    assert run_script(image_identity, "matching", "--count", 200)["half_equal_files"]["missed_copies"] == 0
    assert run_script(image_identity, "cost", coco_path)["images"] == 40
    margins = run_script(image_identity, "margins", coco_path.with_name("images"), "--copies", 1)
    assert margins["quality_75"]["found"] == 1


def test_command_jobs_match_the_commands_and_the_function_signatures(tmp_path):
    jobs = command_jobs.write_data_jobs(tmp_path, tmp_path / "small", scale=0.02)
    for job in jobs:
        inspect.signature(pkgutil.resolve_name(f"eagle_swap.{job.function_name}")).bind(**job.options)
        if job.name.startswith(("score", "data")):
            assert run_json_command(*job.build_arguments())


def test_select_checks_keeps_the_order_of_importance():
    checks = gpu_checks.select_checks(gpu_checks.build_checks(has_gpu=True), ["swap", "guided"])
    assert [check.name for check in checks] == [
        "guided-llava",
        "guided-llava-24gb",
        "guided-instructblip",
        "guided-instructblip-24gb",
        "swap",
    ]


def test_select_checks_raises_when_a_name_is_unknown():
    with pytest.raises(ValueError, match="but got guide"):
        gpu_checks.select_checks(gpu_checks.build_checks(has_gpu=True), ["guide"])


def test_run_checks_continues_after_a_failure_and_a_timeout(tmp_path, capsys):
    checks = [
        gpu_checks.Check("failure", ["-c", "raise SystemExit('reason')"], 10),
        gpu_checks.Check("timeout", ["-c", "import time; time.sleep(60)"], 0.2),
        gpu_checks.Check("success", ["-c", """print('{"hardware": "CPU"}\\nwarning')"""], 10),
    ]
    assert not gpu_checks.run_checks(checks, 60, tmp_path)
    output = capsys.readouterr().out
    assert output == (tmp_path / "results.jsonl").read_text()
    failure, timeout, success = map(json.loads, output.splitlines())
    assert (failure["status"], failure["output_tail"]) == ("failed", "reason")
    assert timeout["status"] == "timeout"
    assert (success["status"], success["result"]) == ("passed", {"hardware": "CPU"})


def test_run_checks_skips_when_no_time_remains(tmp_path):
    assert not gpu_checks.run_checks([gpu_checks.Check("unused", ["-c", "pass"], 10)], 1, tmp_path)
    assert json.loads((tmp_path / "results.jsonl").read_text())["status"] == "skipped"
