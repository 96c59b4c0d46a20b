"""Training on boxes, image-level labels, pseudo-labels and Open Images."""

import json

import numpy as np
import pytest
from PIL import Image

from eagle_swap.data import open_masks
from eagle_swap.errors import EagleError
from eagle_swap.evaluate import evaluate_masks
from eagle_swap.tower import open_tower
from eagle_swap.train import Recipe, train
from helpers import tiny_models
from helpers.cli import run_command, run_json_command
from helpers.dataset_server import write_open_images
from helpers.towers import find_differing_keys
from helpers.training import read_tower_weights
from helpers.validation_hosts import write_indifferent_host


@pytest.fixture
def box_data(coco_path, tmp_path):
    """A COCO file with boxes instead of masks, and its image directory."""
    content = json.loads(coco_path.read_text())
    for item in content["annotations"]:
        left, top, right, _, _, bottom, *_ = item.pop("segmentation")[0]
        item["bbox"] = [left, top, right - left, bottom - top]
    (tmp_path / "boxes.json").write_text(json.dumps(content))
    return tmp_path / "boxes.json", coco_path.parent / "images"


def test_open_masks_reads_boxes_as_rectangles_only_when_requested(coco_path, box_data):
    assert np.array_equal(
        open_masks(*box_data, "boxes").load_sample(1, [3, 5])[1], open_masks(coco_path).load_sample(1, [3, 5])[1]
    )
    with pytest.raises(EagleError, match=r"no usable masks.*--use"):
        open_masks(*box_data)


@pytest.mark.parametrize("use", ["boxes", "labels"])
def test_train_improves_mask_accuracy_without_masks(get_model_directory, box_data, tmp_path, use):
    recipe = Recipe(contrastive=1, rate=2e-2, rank=8, blocks=2, hand_over="last")
    tower = train(
        get_model_directory("siglip"),
        box_data[0],
        tmp_path / "t.pt",
        images=box_data[1],
        use=use,
        recipe=recipe,
        steps=60,
    ).tower
    assert open_tower(tower).provenance.training["use"] == use
    evaluation = evaluate_masks(get_model_directory("siglip"), tiny_models.write_coco(tmp_path, 30, seed=1), tower)
    assert evaluation.verdict == "better"


@pytest.mark.parametrize("host", ["llavanext", "vipllava"])
def test_train_validates_a_mask_recipe_on_masks_when_the_host_needs_tiles_or_several_blocks(
    get_model_directory, coco_path, tmp_path, host
):
    options = {"recipe": {"extends": "masks", "batch": 2, "hand_over": "last"}, "lender": get_model_directory("clip")}
    result = train(get_model_directory(host), coco_path, tmp_path / "eagle.pt", steps=1, device="cpu", **options)
    assert result.acceptance is None and "mean_accuracy" in result.validation.before


def test_train_gives_equal_weights_for_masks_boxes_and_labels_with_guided_recipe(
    get_model_directory, coco_path, box_data, tmp_path
):
    host = write_indifferent_host(get_model_directory("idefics3"), tmp_path / "host")
    results = (
        train(host, data, tmp_path / f"{use}.pt", images=box_data[1], use=use, recipe="guided", steps=2, device="cpu")
        for use, data in (("masks", coco_path), ("boxes", box_data[0]), ("labels", box_data[0]))
    )
    first, *others = (read_tower_weights(result.tower) for result in results)
    assert find_differing_keys(first, read_tower_weights(host))
    assert not any(find_differing_keys(first, other) for other in others)


def test_train_completes_step_on_open_images(get_model_directory, tmp_path):
    open_images_directory = write_open_images(tmp_path / "open-images")
    for seed, path in enumerate(sorted(open_images_directory.rglob("*.jpg"))):  # the served images are copies of one
        Image.fromarray(np.random.default_rng(seed).integers(0, 256, (64, 48, 3), dtype=np.uint8)).save(path)
    recipe = Recipe.load("galore-both")
    assert (recipe.supervise, recipe.masks, recipe.batch) == ("both", "one", 512)
    assert (
        train(get_model_directory("clip"), open_images_directory, tmp_path / "eagle.pt", recipe=recipe, steps=1).step
        == 1
    )


def test_train_records_detector_of_real_pseudo_labels(test_data_directory, get_model_directory, tmp_path):
    dataset = open_masks(test_data_directory / "data" / "coco" / "val.json")
    image_indices = [
        index
        for index in range(len(dataset.files))
        if "person" in (dataset.classes[label] for label in dataset.present(index))
    ][:8]
    (tmp_path / "my images").mkdir()
    for image_index in image_indices:
        (tmp_path / "my images" / dataset.files[image_index]).write_bytes(
            dataset.get_image_path(image_index).read_bytes()
        )
    assert run_json_command("data", "label", tmp_path / "my images", "--out", tmp_path / "boxes.json")["photos"] == 8
    assert "person" in open_masks(tmp_path / "boxes.json", tmp_path / "my images", "boxes").classes
    options = {"images": tmp_path / "my images", "use": "boxes", "recipe": Recipe(contrastive=1, hand_over="last")}
    train(get_model_directory("clip"), tmp_path / "boxes.json", tmp_path / "t.pt", steps=1, **options)
    assert "model-labelled by facebook/detr-resnet-50" in run_command("inspect", tmp_path / "t.pt").stdout
