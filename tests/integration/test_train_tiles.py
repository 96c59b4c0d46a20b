"""`train` on a host that tiles: its pixels, its validation, its plan and its resumption, in both views."""

import json
import signal
from contextlib import suppress
from dataclasses import replace

import pytest
import torch
from click.testing import CliRunner
from PIL import Image, ImageOps
from torch.nn.modules.module import register_module_forward_pre_hook
from transformers import AutoProcessor

from eagle_swap import swap_on_disk
from eagle_swap.adapters import YES_NO_TEMPLATE
from eagle_swap.cli.swap import main
from eagle_swap.data import open_masks, split_dataset
from eagle_swap.errors import AcceptanceError, ConfigError, TrainingInterruptedError
from eagle_swap.evaluate import ObjectPresenceTask, evaluate_pope
from eagle_swap.tower import open_tower
from eagle_swap.train import Recipe, plan_training, train
from eagle_swap.train.checkpointing import open_checkpoint, save_checkpoint
from eagle_swap.train.encoder import TrainableEncoder
from helpers.tiny_models import write_coco
from helpers.towers import find_differing_keys
from helpers.training import CPU_OPTIONS, call_at_step, interrupt_training, read_tower_weights
from helpers.validation_hosts import write_indifferent_host

RECIPE = Recipe(guide=1, anchor=1, kl=0.1, blocks=1, batch=4, rate=2e-2, rank=8, refresh=2)
OPTIONS = {"recipe": RECIPE, **CPU_OPTIONS}


@pytest.fixture(scope="module")
def host(get_model_directory, tmp_path_factory):
    return write_indifferent_host(get_model_directory("idefics3"), tmp_path_factory.mktemp("host"))


@pytest.mark.parametrize(("tiles", "is_tiled"), [(None, True), (False, False)])
def test_train_passes_the_pixels_of_the_processor_and_records_the_view(host, tmp_path, tiles, is_tiled):
    coco_path = write_coco(tmp_path, 8)
    dataset = open_masks(coco_path)
    image_processor = AutoProcessor.from_pretrained(host).image_processor
    batches = []

    def record_batch(module, inputs):
        if isinstance(module, TrainableEncoder):
            batches.append((torch.is_grad_enabled(), inputs[0]))

    with register_module_forward_pre_hook(record_batch):
        result = train(host, coco_path, tmp_path / "eagle.pt", steps=2, tiles=tiles, **OPTIONS)

    assert open_tower(result.tower).provenance.tiles is open_tower(result.last).provenance.tiles is is_tiled
    del batches[0]  # The warm-up of the throughput measurement is untiled.
    assert {is_training for is_training, _ in batches} == {False, True}
    for _, batch in batches:
        for sample, pixels in zip(batch.samples, batch.pixels.split(batch.tile_counts)):
            image = Image.open(dataset.get_image_path(sample.image_index))
            image = ImageOps.mirror(image) if sample.mirrored else image
            expected = image_processor([image], do_image_splitting=is_tiled, return_tensors="pt")["pixel_values"][0]
            assert len(pixels) == (5 if is_tiled else 1) and pixels.equal(expected)


@pytest.mark.parametrize("tiles", [None, False])
def test_validation_gives_the_answers_of_eval_on_the_exported_tower(get_model_directory, coco_path, tmp_path, tiles):
    host = get_model_directory("idefics3")
    arguments = host, coco_path, tmp_path / "eagle.pt"
    interrupt_training(*arguments, steps=3, step=3, tiles=tiles, **OPTIONS)
    validations = open_checkpoint(tmp_path / "eagle.checkpoint.safetensors").state.validations
    with suppress(AcceptanceError):  # The last step is exported in either case.
        train(*arguments, steps=3, tiles=tiles, **OPTIONS)

    split = split_dataset(coco_path, None, None, (), 256)
    requests = ObjectPresenceTask(split.validation_dataset, split.validation_indices).requests
    questions = [
        {"question_id": index, "image": request.image_path.name, "text": request.prompt, "label": "yes"}
        for index, request in enumerate(requests)
    ]
    questions_path = tmp_path / "questions.jsonl"
    questions_path.write_text("".join(json.dumps(question) + "\n" for question in questions))
    options = {"out": tmp_path / "answers", "max_new_tokens": 4, "prompt_template": YES_NO_TEMPLATE, **CPU_OPTIONS}
    evaluate_pope(host, questions_path, coco_path.parent / "images", tmp_path / "eagle.last.pt", **options)

    assert validations[0].rows != validations[-1].rows
    for name, validation in (("before", validations[0]), ("after", validations[-1])):
        answers = [json.loads(line) for line in (tmp_path / "answers" / f"{name}.jsonl").read_text().splitlines()]
        assert [row[2] for row in validation.rows] == [answer["text"] for answer in answers]
        assert [row[3] for row in validation.rows] == pytest.approx([answer["margin"] for answer in answers], abs=1e-3)


def test_tiled_run_resumes_exactly_with_its_stored_recipe_and_only_in_its_view(host, coco_path, tmp_path):
    uninterrupted = train(host, coco_path, tmp_path / "uninterrupted.pt", steps=5, **OPTIONS)
    arguments = host, coco_path, tmp_path / "eagle.pt"
    interrupt_training(*arguments, steps=5, **OPTIONS)
    with pytest.raises(ConfigError, match=r"differs in: tiles \(saved True, current False\)"):
        train(*arguments, steps=5, tiles=False, **OPTIONS)
    resumed = train(*arguments, steps=5, **CPU_OPTIONS)
    assert not find_differing_keys(read_tower_weights(resumed.last), read_tower_weights(uninterrupted.last))


def test_checkpoint_without_a_view_resumes_untiled_without_an_option(host, coco_path, tmp_path):
    arguments = host, coco_path, tmp_path / "eagle.pt"
    interrupt_training(*arguments, steps=5, tiles=False, **OPTIONS)
    with pytest.raises(ConfigError, match="differs in: tiles"):
        plan_training(*arguments, steps=5, **OPTIONS)
    checkpoint_path = tmp_path / "eagle.checkpoint.safetensors"
    checkpoint = open_checkpoint(checkpoint_path)
    del checkpoint.state.run_identity["tiles"]
    save_checkpoint(checkpoint_path, checkpoint.state, checkpoint.read_optimizer_tensors(), {})

    with call_at_step(1, lambda: signal.raise_signal(signal.SIGINT)), pytest.raises(TrainingInterruptedError):
        train(*arguments, steps=5, **OPTIONS)
    assert open_tower(train(*arguments, steps=5, **OPTIONS).last).provenance.tiles is False


def test_time_limit_reduces_the_validation_images_and_a_resume_keeps_them(host, tmp_path, capsys):
    arguments = host, write_coco(tmp_path, 8), tmp_path / "eagle.pt"
    options = {"val": write_coco(tmp_path / "val", 14, seed=1), "steps": 3, **OPTIONS}
    assert plan_training(*arguments, **options).validation_image_count == 14
    interrupt_training(*arguments, minutes=1e-6, **options)
    log = capsys.readouterr().err
    assert "5.0 tiles per image" in log and "10 of 14 held-out images" in log
    assert "will take longer" in log and "--no-tiles, which is about 5 times faster" in log
    with suppress(AcceptanceError):
        train(*arguments, **options)
    assert len(open_tower(tmp_path / "eagle.last.pt").provenance.validated_on) == 10


@pytest.mark.parametrize(("recipe", "reason"), [("masks", "a mask loss"), ("paper", "random crops")])
def test_train_is_untiled_for_mask_losses_and_random_crops(
    host, get_model_directory, coco_path, tmp_path, capsys, recipe, reason
):
    options = {"recipe": replace(Recipe.load(recipe), batch=4), "lender": get_model_directory("siglip"), **CPU_OPTIONS}
    result = train(host, coco_path, tmp_path / "eagle.pt", steps=1, **options)
    assert open_tower(result.tower).provenance.tiles is False
    assert f"untiled, since the recipe has {reason}" in capsys.readouterr().err


def test_train_rejects_tiles_with_random_crops(host, coco_path, tmp_path):
    with pytest.raises(ConfigError, match=r"`least_area` is 0\.5.*--no-tiles"):
        train(host, coco_path, tmp_path / "eagle.pt", recipe=replace(RECIPE, least_area=0.5), tiles=True)


def test_plan_follows_a_processor_with_tiling_disabled(host, get_tuned_tower_path, coco_path, tmp_path):
    untiled_host = swap_on_disk(host, get_tuned_tower_path("idefics3"), tmp_path / "host", tiles=False).out
    arguments = untiled_host, coco_path, tmp_path / "eagle.pt"
    assert plan_training(*arguments, steps=1, **OPTIONS).tiles is False
    with pytest.raises(ConfigError, match="has tiling disabled"):
        plan_training(*arguments, steps=1, tiles=True, **OPTIONS)


@pytest.mark.parametrize(
    ("name", "flags", "expected"), [("idefics3", [], True), ("idefics3", ["--no-tiles"], False), ("llava", [], False)]
)
def test_dry_run_reports_the_view(get_model_directory, coco_path, tmp_path, name, flags, expected):
    arguments = [f"--base={get_model_directory(name)}", f"--data={coco_path}", f"--out={tmp_path / 'eagle.pt'}"]
    result = CliRunner().invoke(main, ["train", *arguments, *flags, "--dry-run", "--json"])
    assert json.loads(result.stdout)["tiles"] is expected
    assert ("  view  " in result.stderr) == (name == "idefics3")
