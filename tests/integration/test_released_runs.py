"""Runs that an earlier release started must continue in every later release. Their files are never regenerated."""

import json
import shutil
from itertools import chain
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from eagle_swap import EagleError
from eagle_swap.evaluate import evaluate_pope
from eagle_swap.inference import InferenceEngine
from eagle_swap.retrain import retrain_llava
from eagle_swap.tower import open_tower
from eagle_swap.train import train
from helpers.hosts import load_model

RELEASED_DIRECTORY = Path(__file__).parents[1] / "released" / "format-1"
CPU_OPTIONS = {"device": "cpu", "precision": "fp32"}


@pytest.fixture
def enter_copy(tmp_path, monkeypatch):
    def copy_and_enter(name):
        monkeypatch.chdir(shutil.copytree(RELEASED_DIRECTORY / name, tmp_path / name))

    return copy_and_enter


@pytest.mark.parametrize("base", ["clip", "llava"])
def test_train_resumes_released_checkpoint_to_the_weights_of_an_uninterrupted_run(enter_copy, capsys, base):
    """The data has renamed copies, an unannotated category and `Cat` beside `cat`, which new runs treat differently."""
    enter_copy("resume")
    result = train(base, "instances.json", f"{base}-tower.pt", recipe=f"{base}.yaml", steps=12, **CPU_OPTIONS)

    assert "from step 7" in capsys.readouterr().err
    tower = open_tower(result.last)
    actual_weights = {**tower.weights, **tower.read_text_weights()}
    for name, expected in load_file(f"{base}.expected.safetensors").items():
        torch.testing.assert_close(actual_weights[name], expected, rtol=0, atol=2e-4, msg=name)


@pytest.mark.parametrize("recipe", [None, "captions"])
def test_train_resumes_format_2_with_its_caption_loss_and_validation_prompt(enter_copy, monkeypatch, recipe):
    prompts, generate = [], InferenceEngine.generate
    monkeypatch.setattr(InferenceEngine, "generate", lambda *args: prompts.extend(chain(*args[2])) or generate(*args))
    enter_copy("resume")
    shutil.copytree(RELEASED_DIRECTORY.with_name("format-2"), ".", dirs_exist_ok=True)
    overrides = {"rank": 4, "batch": 2, "rate": 0.05, "hand_over": "last"}
    result = train("llava", "instances.json", "captions.pt", recipe=recipe, overrides=overrides, steps=4, **CPU_OPTIONS)

    actual_weights = open_tower(result.last).weights
    for name, expected in load_file("captions.expected.safetensors").items():
        torch.testing.assert_close(actual_weights[name], expected, rtol=0, atol=2e-4, msg=name)
    assert {prompt.partition("\n")[2] for prompt in prompts} == {"Answer the question using a single word or phrase."}


def test_train_rejects_released_checkpoint_when_the_recipe_differs(enter_copy):
    enter_copy("resume")
    with pytest.raises(EagleError, match="seed"):
        train("clip", "instances.json", "clip-tower.pt", recipe="clip.yaml", steps=12, seed=99, **CPU_OPTIONS)


def test_evaluate_pope_reuses_released_answers(enter_copy):
    enter_copy("resume")
    answers_path = Path("answers/after.jsonl")
    records = [json.loads(line) for line in answers_path.read_text().splitlines()]
    # The random model never generates this text, so it remains only if the saved answer is reused.
    records[0]["text"] = "No, saved"
    answers_path.write_text("".join(json.dumps(record) + "\n" for record in records[:-1]))

    options = {"out": "answers", "max_new_tokens": 3, **CPU_OPTIONS}
    evaluate_pope("llava", "pope/questions.jsonl", "pope/images", "tuned.pt", **options)

    texts = [json.loads(line)["text"] for line in answers_path.read_text().splitlines()]
    assert texts == [record["text"] for record in records]


def test_retrain_llava_continues_only_the_run_in_a_released_record(enter_copy):
    enter_copy("retrain")
    options = {"language_model": "language", "projector": "projector", "max_length": 300, "batch": 2, **CPU_OPTIONS}
    with pytest.raises(EagleError, match=r"differs in.*tower"):
        retrain_llava("tower", "records.json", "images", "model", codebase="transformers", **options)
    assert retrain_llava("tuned", "records.json", "images", "model", codebase="transformers", **options).trained


@pytest.mark.parametrize("tune", ["all", "lora"])
def test_retrain_llava_resumes_released_checkpoint_to_the_weights_of_an_uninterrupted_run(enter_copy, capsys, tune):
    """That release used the Trainer of transformers, so this also compares the optimizer and the schedule with it."""
    enter_copy("retrain")
    shutil.copytree(RELEASED_DIRECTORY / "retrain-checkpoints", ".", dirs_exist_ok=True)
    options = {"language_model": "language", "projector": "projector", "max_length": 300, "batch": 2, **CPU_OPTIONS}
    options.update(codebase="transformers", tune=tune, epochs=3, rate=1e-2)
    assert len(retrain_llava("tuned", "records.json", "images", tune, **options).losses) == 6
    assert "checkpoint-3" in capsys.readouterr().err
    shutil.copy(f"{tune}.expected.safetensors", shutil.copytree(tune, Path("expected")) / "model.safetensors")
    actual, expected = (load_model(directory).state_dict() for directory in (tune, "expected"))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
