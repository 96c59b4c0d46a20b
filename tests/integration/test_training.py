"""`train` from its options to its files: learning, checkpoint selection, acceptance and several processes."""

import json
import os
import shutil
from contextlib import suppress
from dataclasses import replace

import pytest
import torch

from eagle_swap import last_swap, patch
from eagle_swap.errors import AcceptanceError, ConfigError
from eagle_swap.evaluate import evaluate_masks
from eagle_swap.files import lock_output
from eagle_swap.tower import open_tower
from eagle_swap.train import Recipe, train
from helpers.hosts import load_model
from helpers.tiny_models import write_coco
from helpers.towers import find_differing_keys
from helpers.training import CPU_OPTIONS, QUICK_RECIPE, read_metrics, read_tower_weights, read_validation_scores
from helpers.validation_hosts import write_indifferent_host, write_opposite_hosts


@pytest.mark.parametrize("base_name", ["clip", "siglip"])
@pytest.mark.parametrize("masks", ["all", "one"])
def test_train_improves_mask_accuracy_on_held_out_images(get_model_directory, coco_path, tmp_path, base_name, masks):
    base = get_model_directory(base_name)
    recipe = replace(QUICK_RECIPE, masks=masks, tune_text=masks == "one", refresh=20)
    result = train(base, coco_path, tmp_path / "eagle.pt", recipe=recipe, steps=60)
    evaluation = evaluate_masks(base, write_coco(tmp_path, 30, seed=1), result.tower)
    assert evaluation.verdict == "better" and evaluation.change["accuracy"] > 25
    changed_names = find_differing_keys(dict(open_tower(base).weights), dict(open_tower(result.tower).weights))
    assert sorted(changed_names) == [
        f"blocks.{index}.{layer}.weight"
        for index in (1, 2)
        for layer in ("attn.proj", "attn.qkv", "mlp.fc1", "mlp.fc2")
    ]
    assert bool(open_tower(result.tower).read_text_weights()) == recipe.tune_text
    assert sorted(path.name for path in tmp_path.glob("*eagle*")) == [
        "eagle.README.md",
        "eagle.last.pt",
        "eagle.metrics.jsonl",
        "eagle.metrics.png",
        "eagle.pt",
    ]


@pytest.mark.parametrize(("host", "parent"), [("idefics3", "siglip"), ("llava", "clip"), ("instructblip", None)])
def test_train_defaults_to_the_grounded_recipe_for_a_host(get_model_directory, coco_path, tmp_path, host, parent):
    host_directory = write_indifferent_host(get_model_directory(host), tmp_path / "host")
    parent_directory = get_model_directory(parent) if parent else None
    result = train(
        host_directory,
        coco_path,
        tmp_path / "eagle.pt",
        steps=2,
        overrides={"batch": 2, "caption_tokens": 4},
        lender=parent_directory,
    )
    record = read_metrics(result.metrics)[1]
    assert record["guide"] > 0 and {"kl", "caption", "presence"} <= record.keys() and "contrastive" not in record
    assert open_tower(result.tower).provenance.training["recipe"]["caption_unlikelihood"] > 0
    tuned_weights = open_tower(result.tower).weights
    assert bool({"head.weight", "attn_pool.latent"} & set(tuned_weights)) == bool(parent)
    assert last_swap(patch(load_model(host_directory), result.tower)).changed
    original_weights = dict(open_tower(get_model_directory(host)).weights)
    changed_names = find_differing_keys(original_weights, {name: tuned_weights[name] for name in original_weights})
    expected_block = 1 if host == "llava" else 2  # LLaVA never runs its last block.
    assert {name.split(".")[1] for name in changed_names} == {str(expected_block)}


def test_train_omits_the_default_presence_loss_when_the_host_has_no_token_for_yes(
    get_model_directory, coco_path, tmp_path
):
    host_directory = shutil.copytree(get_model_directory("llava"), tmp_path / "host")
    tokenizer_path = host_directory / "tokenizer.json"
    tokenizer_path.write_text(tokenizer_path.read_text().replace('"yes"', '"oui"').replace('"Yes"', '"Oui"'))
    with suppress(AcceptanceError):
        train(host_directory, coco_path, tmp_path / "eagle.pt", steps=1, overrides={"batch": 2, "caption_tokens": 4})
    recipe = open_tower(tmp_path / "eagle.last.pt").provenance.training["recipe"]
    assert recipe["caption"] and "presence" not in recipe


def test_train_exports_the_best_step_and_keeps_the_last(get_model_directory, coco_path, tmp_path):
    """The tower learns the training labels, and the validation labels of half the classes contradict them."""
    validation_path = write_coco(tmp_path, 12, seed=1)
    content = json.loads(validation_path.read_text())
    for annotation in content["annotations"]:
        annotation["category_id"] = {0: 1, 1: 2, 2: 0}.get(annotation["category_id"], annotation["category_id"])
    validation_path.write_text(json.dumps(content))
    options = {"val": validation_path, "recipe": replace(QUICK_RECIPE, hand_over="best"), "steps": 30, **CPU_OPTIONS}
    result = train(get_model_directory("clip"), coco_path, tmp_path / "eagle.pt", **options)
    accuracies = {step: scores["accuracy"] for step, scores in read_validation_scores(result.metrics).items()}
    best_step = max(reversed(accuracies), key=accuracies.get)
    assert (result.step, result.validation.after["accuracy"]) == (best_step, accuracies[best_step])
    assert [open_tower(path).provenance.training["step"] for path in (result.tower, result.last)] == [best_step, 30]
    assert find_differing_keys(read_tower_weights(result.tower), read_tower_weights(result.last))


@pytest.mark.parametrize("hand_over", ["best", "last"])
def test_train_rejects_the_tower_exactly_when_the_hosts_auc_decreases(
    get_model_directory, coco_path, tmp_path, hand_over
):
    recipe = Recipe(guide=1, rate=0.1, hand_over=hand_over)  # High enough to change the AUC.
    outcomes = []
    for host_directory in write_opposite_hosts(get_model_directory("llava"), tmp_path):
        output_path = host_directory / "run" / "eagle.pt"
        message = ""
        try:
            train(host_directory, coco_path, output_path, recipe=recipe, steps=2, **CPU_OPTIONS)
        except AcceptanceError as error:
            message = str(error)
        before, after = read_validation_scores(output_path.with_suffix(".metrics.jsonl")).values()
        is_accepted = after["auc"] >= before["auc"]
        assert output_path.exists() == is_accepted != ("scores below the original" in message)
        assert open_tower(output_path.with_suffix(".last.pt")).provenance.training["accepted"] is is_accepted
        outcomes.append(is_accepted)
    assert sorted(outcomes) == [False, True]


def test_train_reports_cosine_distance_when_learning_rate_is_too_high(get_model_directory, coco_path, tmp_path, capsys):
    recipe = replace(QUICK_RECIPE, rate=3, anchor=0)
    result = train(get_model_directory("clip"), coco_path, tmp_path / "eagle.pt", recipe=recipe, steps=6)
    assert result.token_cosine < 0.9 and "far from the original" in " ".join(result.validation.notes)
    assert f"cosine distance {1 - result.token_cosine:.4f}" in capsys.readouterr().err


def test_train_records_its_images_and_omits_excluded_ones(get_model_directory, coco_path, tmp_path):
    base = get_model_directory("clip")
    questions_path = tmp_path / "questions.jsonl"
    questions_path.write_text("".join(json.dumps({"image": f"x/s0-{index}.png"}) + "\n" for index in range(10)))
    options = {"recipe": QUICK_RECIPE, "steps": 6, "exclude": questions_path}
    cases = [("a.pt", None, (26, 4)), ("b.pt", write_coco(tmp_path, 4, seed=1), (30, 4))]
    for file_name, validation_path, expected_counts in cases:
        result = train(base, coco_path, tmp_path / file_name, val=validation_path, **options)
        provenance = open_tower(result.tower).provenance
        trained_ids, validated_ids = provenance.trained_on, provenance.validated_on
        assert (len(trained_ids), len(validated_ids)) == expected_counts and not trained_ids & validated_ids
        image_names = {image_id.split("/")[0] for image_id in trained_ids | validated_ids}
        assert not image_names & {f"s0-{index}" for index in range(10)}
    assert evaluate_masks(base, coco_path, result.tower).trained_on["photos"] == 30


@pytest.mark.parametrize("file_name", ["eagle.pt", "eagle.last.pt"])
def test_train_rejects_an_existing_output_before_loading_the_base(coco_path, tmp_path, file_name):
    (tmp_path / file_name).write_text("existing")
    with pytest.raises(ConfigError, match=f"{file_name} exists already"):
        train("no-such-base", coco_path, tmp_path / "eagle.pt")
    assert os.listdir(tmp_path) == [file_name] and (tmp_path / file_name).read_text() == "existing"


def test_train_rejects_a_locked_output_before_loading_the_base(coco_path, tmp_path):
    with lock_output(tmp_path / "eagle"), pytest.raises(ConfigError, match="Another run"):
        train("no-such-base", coco_path, tmp_path / "eagle.pt")


def test_train_sends_metrics_to_tensorboard_when_requested(get_model_directory, coco_path, tmp_path):
    event_accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    options = {"recipe": QUICK_RECIPE, "steps": 3, "log_to": "tensorboard"}
    result = train(get_model_directory("clip"), coco_path, tmp_path / "eagle.pt", **options)
    events = event_accumulator.EventAccumulator(str(tmp_path / "eagle.tensorboard")).Reload().Scalars("contrastive")
    expected = [record["contrastive"] for record in read_metrics(result.metrics) if "contrastive" in record]
    assert [event.value for event in events] == pytest.approx(expected)


def test_train_gives_the_same_weights_in_low_memory_mode(get_model_directory, coco_path, tmp_path):
    options = {"recipe": replace(QUICK_RECIPE, eps=1e-3), "steps": 3, "precision": "fp32"}
    default_path, low_memory_path = (
        train(get_model_directory("clip"), coco_path, tmp_path / f"{lean}.pt", lean=lean, **options).tower
        for lean in (False, True)
    )
    torch.testing.assert_close(read_tower_weights(default_path), read_tower_weights(low_memory_path), atol=2e-4, rtol=0)
