from dataclasses import replace

import numpy as np
import pytest
import torch

from eagle_swap.adapters import load_runner
from eagle_swap.base_model import load_base_model
from eagle_swap.data import SampleSpec, open_masks, split_dataset
from eagle_swap.evaluate import GenerationOptions, HostEvaluator
from eagle_swap.runtime import DeviceConfig, DistributedContext
from eagle_swap.tower import build_timm_model, embed_patches
from eagle_swap.train import Recipe
from eagle_swap.train.feature_cache import FeatureCache
from eagle_swap.train.train_step import TrainStep
from eagle_swap.train.validation import Validator
from eagle_swap.train.validation_encoder import TrainingTowerSource
from helpers import tiny_models
from helpers.hosts import BUILDERS
from helpers.towers import find_differing_keys
from helpers.train_steps import build_train_step
from helpers.training import QUICK_RECIPE


@pytest.mark.parametrize(("stored_dtype", "precision"), [(torch.bfloat16, "fp32"), (torch.float16, "bf16")])
def test_training_tower_source_rounds_the_weights_to_the_dtype_of_the_host(
    get_model_directory, coco_path, tmp_path, stored_dtype, precision
):
    model, processor = BUILDERS["llava"]()
    host_directory = tiny_models.save_model(tmp_path, model.to(stored_dtype), processor)
    base = load_base_model(host_directory, lender=get_model_directory("clip"))
    dataset = open_masks(coco_path)
    device_config = DeviceConfig.from_options("cpu", precision)
    recipe = replace(QUICK_RECIPE, anchor=0)
    train_step = TrainStep(
        base, None, recipe, range(1, 2), dataset, dataset.with_masks(), device_config, DistributedContext()
    )
    source = TrainingTowerSource(train_step, dataset, np.arange(4), as_stored=True)
    train_step.step(source.batches, 4, 1e-3)
    tuned_weights = train_step.copy_weights()
    weights = {**base.weights, **{name: tensor.to(stored_dtype) for name, tensor in tuned_weights.items()}}
    reference = build_timm_model(weights, base.architecture, base.numerics, base.preprocessing.image_size)
    pixels = torch.cat([batch.pixels for batch in source.batches])
    expected = reference.blocks[: base.active_block_count](embed_patches(reference, pixels, base.preprocessing))

    actual = torch.cat([torch.cat(encoded.hidden_states) for _, encoded in source.iter_host_features(range(4))])
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)
    assert not find_differing_keys(train_step.copy_weights(), tuned_weights)
    for layer in train_step.encoder.layers.values():
        assert layer.compute_weight.equal(layer.weight.to(device_config.dtype))


def test_validation_of_a_host_shows_its_progress(get_model_directory, coco_path, capsys, caplog, monkeypatch):
    train_step, _ = build_train_step(get_model_directory("idefics3"), coco_path, Recipe(guide=1), device="cpu")
    split = split_dataset(coco_path, None, None, (), 3, "masks")
    caplog.set_level("INFO", logger="eagle_swap")
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)

    Validator(train_step, split).run_validation()

    progress = capsys.readouterr().err
    assert "validation:" in progress and f"0/{len(split.validation_indices)} " in progress


@pytest.mark.parametrize("host", ["llava", "idefics3", "instructblip"])
def test_validator_gives_the_answers_of_eval_without_tiles(get_model_directory, coco_path, host):
    base = load_base_model(get_model_directory(host), with_text=False)
    device_config = DeviceConfig.from_options("cpu", "fp32")
    runner = load_runner(base.host_reference, device_config)
    split = split_dataset(coco_path, None, None, (), 3, "masks")
    arguments = split.train_dataset, split.train_indices, device_config, DistributedContext()
    validator = Validator(
        TrainStep(base, runner, Recipe(guide=1), range(1, 2), *arguments, use_host_processor=True), split
    )
    output = validator.run_validation()

    evaluator = HostEvaluator(runner, GenerationOptions(tiles=False))
    task = validator.task
    answers = evaluator.generate_answers(evaluator.build_requests(task), evaluator.get_engine(task))["before"]
    assert [row[:3] for row in output.rows] == [row[:3] for row in task.build_rows(answers)]
    assert [row[3] for row in output.rows] == pytest.approx([answer.margin for answer in answers], abs=1e-3)
    assert output.token_cosine == pytest.approx(1)


@pytest.mark.parametrize(("precision", "expected_frozen_tile_count"), [("fp32", 10), ("bf16", 0)])
def test_iter_tower_features_shares_the_frozen_blocks_between_towers(
    get_model_directory, coco_path, precision, expected_frozen_tile_count
):
    """The host is stored in fp32, so training in bf16 validates on separate copies of the tower."""
    host_directory = get_model_directory("idefics3")
    train_step, loader = build_train_step(
        host_directory, coco_path, Recipe(guide=1), "cpu", precision=precision, tiles=True
    )
    train_step.encoder.cache = FeatureCache(max_bytes=0)
    source = TrainingTowerSource(train_step, train_step.dataset, np.arange(3), as_stored=True)
    original_features = [encoded.hidden_states for _, encoded in source.iter_host_features(range(4))]
    train_step.step([loader.load_batch([SampleSpec(5)])], 1, 1e-2)
    tuned_features = [encoded.hidden_states for _, encoded in source.iter_host_features(range(4))]
    frozen_tiles = []
    train_step.encoder.get_blocks()[0].register_forward_hook(lambda _block, _, output: frozen_tiles.extend(output))

    weights = {"original": train_step.base.weights, "tuned": train_step.copy_weights()}
    outputs = [features for _, features in source.iter_tower_features([1, 2], weights)]
    assert len(frozen_tiles) == expected_frozen_tile_count
    for key, expected in (("original", original_features), ("tuned", tuned_features)):
        torch.testing.assert_close([features[key].hidden_states for features in outputs], expected[1:], atol=0, rtol=0)
    assert not original_features[1][0].equal(tuned_features[1][0])
