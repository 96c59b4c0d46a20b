"""The three outcomes of `train`, on tiny hosts whose answers with the original and the tuned tower are known."""

import json
from contextlib import contextmanager, suppress
from functools import cache
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from torch.nn.modules.module import register_module_forward_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from eagle_swap import EagleError
from eagle_swap.data import open_masks
from eagle_swap.errors import AcceptanceError
from eagle_swap.evaluate import AnswerAgreementTask, ObjectCaptionsTask, ObjectPresenceTask
from eagle_swap.swap import inspect_tower, swap_on_disk
from eagle_swap.train import Recipe, train
from eagle_swap.train.checkpointing import open_checkpoint
from helpers.cli import run_command, run_in_two_processes, run_json_command
from helpers.tiny_models import CLASSES, write_coco
from helpers.training import CPU_OPTIONS, read_validation_scores
from helpers.validation_hosts import (
    write_indifferent_host,
    write_opposite_hosts,
    write_scripted_host,
    write_uniform_coco,
)

IMAGE_COUNT = 16
CAPTION = "a cat a dog in this photo"
# This loss does not depend on the language model, so that all scripted hosts train the same tower.
RECIPE = "contrastive: 1\nrate: 0.05\nrank: 0\nblocks: 2\nbatch: 4\nhand_over: last\n"


@pytest.fixture(scope="module")
def get_arguments(get_model_directory, coco_path, tmp_path_factory):
    """Return a function from the tuned tower's caption and its answer to other questions to a command without --out.

    With the original tower, the host answers every yes/no question with no. With the tuned one it answers correctly.
    """
    directory = tmp_path_factory.mktemp("scripted")
    source, validation_path = get_model_directory("llava"), write_uniform_coco(directory, IMAGE_COUNT)
    (directory / "recipe.yaml").write_text(RECIPE)
    options = {"data": coco_path, "lender": get_model_directory("clip"), "recipe": directory / "recipe.yaml"}
    options.update(steps=3, **CPU_OPTIONS)
    with suppress(AcceptanceError):
        train(source, out=directory / "eagle.pt", val=write_coco(directory, 2, seed=2), **options)
    dataset = open_masks(validation_path)
    tasks = [task(dataset, np.arange(IMAGE_COUNT)) for task in (ObjectPresenceTask, AnswerAgreementTask)]
    image_paths = [dataset.get_image_path(index) for index in range(IMAGE_COUNT)]
    arguments = [text for name, value in {**options, "val": validation_path}.items() for text in (f"--{name}", value)]

    @cache
    def build_arguments(caption, other_answer="2"):
        def build_script(template):
            script = {ObjectCaptionsTask(dataset, np.arange(1)).requests[0].prompt: (CAPTION, caption)}
            for request in tasks[0].requests:
                is_present = any(name in request.prompt for name in CLASSES[:3])
                prompt = tasks[0].get_prompt_template(template).format(question=request.prompt)
                script[prompt] = ("no", "yes" if is_present else "no")
            for request in tasks[1].requests[7:14]:
                script[template.format(question=request.prompt)] = ("2", other_answer)
            return script

        host_directory = tmp_path_factory.mktemp("host")
        write_scripted_host(source, host_directory, directory / "eagle.last.pt", image_paths, build_script)
        return ["train", "--base", str(host_directory), *map(str, arguments)]

    return build_arguments


@pytest.fixture(scope="module")
def improved_run(get_arguments, tmp_path_factory):
    """Return the tower path and the standard output of a run that improves yes/no answers and changes nothing else."""
    tower_path = tmp_path_factory.mktemp("improved") / "eagle.pt"
    return tower_path, run_command(*get_arguments(CAPTION), "--out", tower_path).stdout


def test_train_reports_better_in_every_output(improved_run):
    tower_path, text = improved_run
    report = inspect_tower(tower_path)
    verdicts = {name: task["verdict"] for name, task in report["training"]["acceptance"]["tasks"].items()}
    assert list(verdicts.values()) == ["better", "no measurable change", "no measurable change"]
    assert report["verdict"] == report["training"]["verdict"] == "better" and report["accepted"]
    assert text.splitlines()[-1].startswith("Overall verdict: better. Better on yes/no answers")
    assert "better. Better on yes/no answers" in run_command("inspect", tower_path).stdout
    assert "Overall verdict: **better**" in tower_path.with_suffix(".README.md").read_text()


def test_train_rejects_a_tower_whose_yes_no_answers_improve_when_other_tasks_are_harmed(get_arguments, tmp_path):
    arguments = get_arguments("a cat", "3")
    message = json.loads(run_command(*arguments, "--out", tmp_path / "eagle.pt", "--json", exit_code=1).stdout)["error"]
    assert "Worse on captions (recall" in message and "other questions (agreement 100.0 to" in message
    assert not (tmp_path / "eagle.pt").exists()
    report = inspect_tower(tmp_path / "eagle.last.pt")
    assert report["training"]["validation"]["verdict"] == "better"
    assert (report["verdict"], report["accepted"]) == ("worse", False)
    assert "Better" not in run_command("inspect", tmp_path / "eagle.last.pt").stdout
    with pytest.raises(EagleError, match=r"rejected by `train`.*Worse on"):
        swap_on_disk(arguments[2], tmp_path / "eagle.last.pt", tmp_path / "swapped")
    swap_on_disk(arguments[2], tmp_path / "eagle.last.pt", tmp_path / "swapped", force=True)
    card = (tmp_path / "swapped" / "README.md").read_text()
    assert "Overall verdict: **worse**" in card and "This task alone: **better**" in card


def test_train_exports_a_tower_whose_point_estimate_is_slightly_lower(get_model_directory, coco_path, tmp_path):
    options = {"val": write_coco(tmp_path, IMAGE_COUNT, seed=1), "recipe": Recipe(guide=1, rate=5e-3), "steps": 1}
    auc_changes = []
    for host_directory in write_opposite_hosts(get_model_directory("llava"), tmp_path):
        result = train(host_directory, coco_path, host_directory / "run" / "eagle.pt", **options, **CPU_OPTIONS)
        assert result.as_dict()["verdict"] == inspect_tower(result.tower)["verdict"] == "no measurable change"
        auc_changes.append(result.validation.change["auc"])
    assert min(auc_changes) < 0


def test_train_repeats_an_interrupted_check_in_two_processes_with_the_same_result(
    get_arguments, improved_run, tmp_path
):
    arguments = get_arguments(CAPTION)
    expected = inspect_tower(improved_run[0])["training"]["acceptance"]
    checkpoint_path = tmp_path / "eagle.checkpoint.safetensors"

    def interrupt_check(*_):
        if checkpoint_path.exists() and open_checkpoint(checkpoint_path).state.is_complete:
            raise KeyboardInterrupt

    with register_module_forward_hook(interrupt_check):
        output = run_command(*arguments, "--out", tmp_path / "eagle.pt", exit_code=1).output
    assert "the same command repeats the check" in output and not list(tmp_path.glob("eagle*.pt"))
    actual = run_in_two_processes(*arguments, "--out", str(tmp_path / "eagle.pt"))["acceptance"]
    assert actual["summary"] == expected["summary"]
    for name, task in expected["tasks"].items():
        assert actual["tasks"][name]["after"] == pytest.approx(task["after"]), name


@contextmanager
def restore_initial_weights(step):
    """Undo all training after the update of `step`, so that this step scores as the original tower does."""
    initial_weights, step_counter = {}, count(1)

    def save_weights(optimizer, *_):
        for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
            initial_weights.setdefault(weight, weight.detach().clone())

    def restore_weights(optimizer, *_):
        if next(step_counter) == step:
            for weight, initial_weight in initial_weights.items():
                weight.data.copy_(initial_weight)
            optimizer.synchronize_layers()

    with register_optimizer_step_pre_hook(save_weights), register_optimizer_step_post_hook(restore_weights):
        yield


def test_train_records_the_last_steps_own_result_when_an_earlier_step_is_exported(
    get_model_directory, coco_path, tmp_path
):
    recipe = Recipe(contrastive=1, rate=1e-2, rank=0, batch=20)
    options = {"val": write_coco(tmp_path, 10, seed=1), "recipe": recipe, "steps": 6, **CPU_OPTIONS}
    exported_steps = []
    for host_directory in write_opposite_hosts(get_model_directory("llava"), tmp_path, empty_answers=True):
        output_path = host_directory / "run" / "eagle.pt"
        with restore_initial_weights(step=6):
            result = train(host_directory, coco_path, output_path, lender=get_model_directory("clip"), **options)
        scores = read_validation_scores(result.metrics)
        for path, step in ((result.tower, result.step), (result.last, 6)):
            tasks = inspect_tower(path)["training"]["acceptance"]["tasks"]
            assert len(tasks) == 3 and tasks["object-presence"]["after"] == scores[step]
        exported_steps.append(result.step)
    assert min(exported_steps) < 6


def test_train_reuses_the_recorded_check_when_the_export_is_repeated(get_arguments, tmp_path, monkeypatch):
    arguments = [*get_arguments(CAPTION), "--out", tmp_path / "eagle.pt"]
    with monkeypatch.context() as patch:
        patch.setattr(Path, "unlink", lambda *_, **__: None)  # The checkpoint remains, as after a kill.
        expected = run_json_command(*arguments)["acceptance"]
    result = run_command(*arguments, "--json")
    assert "Running the acceptance check" not in result.stderr
    assert json.loads(result.stdout)["acceptance"]["tasks"].keys() == expected["tasks"].keys()
    assert json.loads(result.stdout)["acceptance"]["summary"] == expected["summary"]


def test_train_checks_only_yes_no_answers_with_too_few_images(get_model_directory, coco_path, tmp_path):
    host_directory = write_indifferent_host(get_model_directory("llava"), tmp_path / "host")
    result = train(host_directory, coco_path, tmp_path / "eagle.pt", recipe=Recipe(guide=1), steps=1, **CPU_OPTIONS)
    assert result.verdict is None and list(result.acceptance.tasks) == ["object-presence"]
    assert "Overall verdict: **none**. Too few images for a verdict: 5" in (tmp_path / "eagle.README.md").read_text()
