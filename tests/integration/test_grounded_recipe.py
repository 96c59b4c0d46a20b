"""The recipe `grounded` is reproducible, and changes neither other recipes nor their checkpoints."""

from dataclasses import replace

import pytest
import torch

from eagle_swap.data import SampleSpec
from eagle_swap.errors import ConfigError
from eagle_swap.train import Recipe, train
from eagle_swap.train.checkpointing import check_run_identity
from helpers.train_steps import build_train_step
from helpers.training import CPU_OPTIONS, interrupt_training, read_metrics

RECIPE = replace(Recipe.load("grounded"), rank=8, batch=4, hand_over="last", caption_tokens=8)


@pytest.mark.parametrize("host", ["idefics3", "instructblip-t5"])
def test_backward_does_not_depend_on_the_micro_batches(get_model_directory, coco_path, host):
    train_step, loader = build_train_step(get_model_directory(host), coco_path, RECIPE, "cpu")
    results = []
    for groups in ([[0, 1, 2]], [[2], [1, 0]]):
        batches = [loader.load_batch(SampleSpec(index, seed=(0, index)) for index in group) for group in groups]
        output = train_step.backward(batches, 3)
        gradient = torch.cat([weight.grad.flatten() for weight in train_step.trainable_weights.values()])
        results.append(({**output.losses, **output.metrics}, gradient))
        train_step.optimizer.zero_grad()
    (values, gradient), (split_values, split_gradient) = results
    assert split_values == pytest.approx(values, abs=1e-5)
    assert (split_gradient - gradient).norm() < 1e-3 * gradient.norm()


def test_backward_is_finite_in_bf16(get_model_directory, coco_path):
    train_step, loader = build_train_step(get_model_directory("llava"), coco_path, RECIPE, precision="bf16")
    update = train_step.step([loader.load_batch([SampleSpec(0), SampleSpec(1)])], 2, 1e-3).update
    assert update.skip_reason is None and update.gradient_norm > 0


def test_train_resumes_to_the_same_losses(get_model_directory, coco_path, tmp_path):
    arguments, options = (get_model_directory("llava"), coco_path), {"recipe": RECIPE, "steps": 4, **CPU_OPTIONS}
    interrupt_training(*arguments, tmp_path / "resumed.pt", **options)
    histories = []
    for name in ("resumed", "uninterrupted"):
        train(*arguments, tmp_path / f"{name}.pt", **options)
        records = read_metrics(tmp_path / f"{name}.metrics.jsonl")
        histories.append([{**record, "images_per_s": None} for record in records if "caption" in record])
    assert len(histories[0]) == 4 and histories[0] == histories[1]
    assert {"presence", "wrong_mentions", "original_right_mentions"} <= histories[0][-1].keys()


def test_to_dict_has_the_keys_of_a_loss_only_if_it_is_enabled():
    assert list(Recipe.load("guided").to_dict())[-2:] == ["margin", "kl"]
    assert list(RECIPE.to_dict())[-8:] == [
        *("caption", "caption_bonus", "caption_penalty", "presence"),
        *("caption_unlikelihood", "caption_synonyms", "caption_prompts", "caption_tokens"),
    ]


@pytest.mark.parametrize("changes", [{"caption": 0}, {"presence": 0}, {"caption_bonus": 1}, {"caption_tokens": 64}])
def test_check_run_identity_rejects_a_change_in_either_direction(tmp_path, changes):
    recipes = RECIPE, replace(RECIPE, **changes)
    for saved, current in (recipes, recipes[::-1]):
        saved_identity, current_identity = ({**recipe.to_dict(), "tiles": False} for recipe in (saved, current))
        check_run_identity(tmp_path, saved_identity, saved_identity, saved)
        with pytest.raises(ConfigError, match=next(iter(changes))):
            check_run_identity(tmp_path, saved_identity, current_identity, current)


def test_check_run_identity_counts_a_caption_key_that_the_checkpoint_lacks_as_its_default(tmp_path):
    recipe = Recipe(caption=1)
    saved_identity = {key: value for key, value in recipe.to_dict().items() if key != "caption_unlikelihood"}
    check_run_identity(tmp_path, saved_identity, {**recipe.to_dict(), "tiles": False}, recipe)
    changed_recipe = replace(recipe, caption_unlikelihood=1)
    with pytest.raises(ConfigError, match=r"caption_unlikelihood \(saved 0.0, current 1.0\)"):
        check_run_identity(tmp_path, saved_identity, {**changed_recipe.to_dict(), "tiles": False}, changed_recipe)
