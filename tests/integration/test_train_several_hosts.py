"""One tower that a BLIP-2 and two InstructBLIPs guide."""

import shutil
from contextlib import suppress
from dataclasses import replace

import pytest
import torch
from transformers import AutoProcessor

from eagle_swap import patch, swap_on_disk
from eagle_swap.data import SampleSpec
from eagle_swap.errors import AcceptanceError, ConfigError, IncompatibleTowerError
from eagle_swap.swap import inspect_tower
from eagle_swap.tower import open_tower
from eagle_swap.train import Recipe, plan_training, train
from helpers.cli import run_command, run_json_command
from helpers.hosts import load_model
from helpers.shared_tower_hosts import write_shared_tower_hosts
from helpers.tiny_models import save_model, write_coco
from helpers.train_steps import build_train_step
from helpers.training import CPU_OPTIONS, interrupt_training, read_metrics, read_tower_weights, read_validation_scores
from helpers.validation_hosts import write_indifferent_host, write_opposite_hosts

RECIPE = replace(Recipe.load("guided"), rate=2e-2, rank=8, refresh=2, batch=2, hand_over="last")


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    """The hosts' directories by name. No tower changes their yes/no scores, so validation rejects none."""
    sources = write_shared_tower_hosts(tmp_path_factory.mktemp("sources"))
    directory = tmp_path_factory.mktemp("hosts")
    return {name: write_indifferent_host(source, directory / name) for name, source in sources.items()}


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    """Four training images, and too few validation images for the slow tasks of the acceptance check."""
    directory = tmp_path_factory.mktemp("data")
    return {"data": write_coco(directory, 4), "val": write_coco(directory, 3, seed=1), **CPU_OPTIONS}


def train_and_read_metrics(base, output_path, **options):
    with suppress(AcceptanceError):
        train(base, out=output_path, **options)
    return read_metrics(output_path.with_suffix(".metrics.jsonl"))


def compute_guide_loss(host_directory, data_path):
    train_step, loader = build_train_step(host_directory, data_path, RECIPE, "cpu")
    return train_step.backward([loader.load_batch(map(SampleSpec, range(4)))], 4).losses["guide"]


def test_train_lowers_the_loss_of_each_host_and_swaps_into_all(hosts, options, tmp_path):
    arguments = [text for name, value in options.items() for text in (f"--{name}", value)]
    arguments += [text for directory in hosts.values() for text in ("--base", directory)]
    arguments += [f"--set={value}" for value in ("rate=2e-2", "rank=0", "anchor=0.1", "kl=0", "hand_over=last")]
    arguments += ["--recipe", "guided", "--steps", 4]
    result = run_json_command("train", *arguments, "--out", tower_path := tmp_path / "eagle.pt")
    assert list(result["acceptance"]["hosts"]) == inspect_tower(tower_path)["guides"] == list(hosts)
    for name, directory in hosts.items():
        swap_on_disk(directory, tower_path, tmp_path / name)
        assert compute_guide_loss(tmp_path / name, options["data"]) < compute_guide_loss(directory, options["data"])
        assert f"yes/no answers of {name}" in (tmp_path / "eagle.README.md").read_text()
    other_host = load_model(hosts["vicuna"])
    other_host.language_projection.weight.data *= -1
    with pytest.raises(IncompatibleTowerError, match="guidance of"):
        patch(other_host, tower_path)


@pytest.mark.parametrize("changes", [{}, {"least_area": 0.5}])
def test_train_runs_each_host_as_it_runs_alone(tmp_path, options, changes):
    """The first step's losses and the validation of the original tower are those of separate runs."""
    hosts = write_shared_tower_hosts(tmp_path)
    options = {**options, "recipe": replace(RECIPE, **changes), "steps": 1}
    names = ["vicuna", "flan"] if changes else list(hosts)
    baseline, step, _ = train_and_read_metrics([hosts[name] for name in names], tmp_path / "all.pt", **options)
    for name in names[1:]:
        own_baseline, own_step, _ = train_and_read_metrics(hosts[name], tmp_path / f"{name}.pt", **options)
        assert step[f"{name}/guide"] == pytest.approx(own_step["guide"], rel=1e-6)
        assert baseline["validation"][f"{name}/auc"] == own_baseline["validation"]["auc"]
    losses = [step[f"{name}/guide"] for name in names]
    assert step["guide"] == pytest.approx(sum(losses) / len(losses))


def test_train_gives_the_same_tower_when_resumed_with_offloaded_hosts(hosts, options, tmp_path, monkeypatch, capsys):
    overrides = {"rank": 8, "batch": 1, "hand_over": "last", "caption_tokens": 4}
    options = {**options, "recipe": "grounded", "overrides": overrides, "steps": 2}
    base = [hosts["blip2"], hosts["vicuna"]]
    with suppress(AcceptanceError):
        train(base, out=tmp_path / "expected.pt", **options)
    assert "offloaded" not in capsys.readouterr().err
    interrupt_training(base, out=tmp_path / "resumed.pt", step=1, **options)
    with pytest.raises(ConfigError, match="differs in: base"):
        train(base[0], out=tmp_path / "resumed.pt", **options)
    with suppress(AcceptanceError):
        train(base, out=tmp_path / "resumed.pt", lean=True, **options)
    assert "offloaded between their turns: blip2, vicuna" in capsys.readouterr().err
    expected, resumed = (read_tower_weights(tmp_path / f"{name}.last.pt") for name in ("expected", "resumed"))
    torch.testing.assert_close(resumed, expected, rtol=0, atol=0)


def test_train_rejects_a_tower_that_harms_one_host(get_model_directory, options, tmp_path):
    base = write_opposite_hosts(get_model_directory("llava"), tmp_path)
    with pytest.raises(AcceptanceError, match="failed the acceptance check") as error:
        train(base, out=tmp_path / "eagle.pt", recipe=replace(RECIPE, rate=0.2), steps=2, **options)
    before, *_, after = read_validation_scores(tmp_path / "eagle.metrics.jsonl").values()
    assert after["auc"] == pytest.approx(before["auc"])  # the mean alone would pass
    (harmed_name,) = (host.name for host in base if after[f"{host.name}/auc"] < before[f"{host.name}/auc"])
    assert f"Rejected on {harmed_name}." in str(error.value)
    assert not (tmp_path / "eagle.pt").exists() and not open_tower(tmp_path / "eagle.last.pt").provenance.accepted


def test_train_checks_every_task_on_each_host(hosts, options, tmp_path, monkeypatch):
    """Also covers a loaded host beside a name, and a first host whose tower is stored in a coarser dtype."""
    monkeypatch.setattr("eagle_swap.evaluate.ObjectCaptionsTask.max_new_tokens", 4)
    processor = AutoProcessor.from_pretrained(hosts["flan"])
    coarse_host = save_model(tmp_path / "coarse", load_model(hosts["flan"]).bfloat16(), processor)
    model = load_model(hosts["vicuna"]).cpu()
    result = train(
        [coarse_host, model],
        out=tmp_path / "eagle.pt",
        processor=[None, AutoProcessor.from_pretrained(hosts["vicuna"])],
        recipe=replace(RECIPE, rate=1e-6),
        steps=1,
        **{**options, "val": write_coco(tmp_path, 10, seed=1)},
    )
    assert result.verdict == "no measurable change" and set(result.acceptance.hosts) == {"coarse", "vicuna"}
    assert [len(host.tasks) for host in result.acceptance.hosts.values()] == [3, 3]
    assert "Check of captions of coarse" in result._repr_html_()
    frozen_weight = open_tower(result.tower).weights["blocks.0.mlp.fc1.weight"]
    assert frozen_weight.equal(model.vision_model.encoder.layers[0].mlp.fc1.weight)


@pytest.mark.parametrize(("name", "difference"), [("instructblip", "their values of"), ("llava", "the first has a")])
def test_train_rejects_hosts_of_different_towers_before_loading_one(
    hosts, get_model_directory, options, tmp_path, name, difference
):
    unloadable_host = shutil.copytree(hosts["blip2"], tmp_path / "host")
    (unloadable_host / "tokenizer.json").write_text("")
    with pytest.raises(IncompatibleTowerError, match=f"do not share a tower: {difference}"):
        plan_training([unloadable_host, get_model_directory(name, 5)], out=tmp_path / "eagle.pt", **options)


def test_train_rejects_a_repeated_host_a_clip_and_a_recipe_without_a_host(
    hosts, get_model_directory, options, tmp_path
):
    arguments = ["train", "--data", options["data"], "--out", tmp_path / "eagle.pt", "--base", hosts["flan"], "--base"]
    for extra_arguments, message in [
        ([f"{hosts['flan']}/"], "twice"),
        ([get_model_directory("clip")], "each must be a host that can be prompted"),
        ([hosts["blip2"], "--recipe", "masks"], "no loss of the recipe prompts a host"),
    ]:
        assert message in run_command(*arguments, *extra_arguments, exit_code=1).output
