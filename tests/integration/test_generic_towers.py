"""Training, swapping and undoing on the real classes of the generic hosts, compared with their own forward pass."""

import json
from dataclasses import replace

import pytest
import torch
import transformers
from PIL import Image

from eagle_swap import patch, swap_on_disk, unpatch
from eagle_swap.adapters import load_runner, resolve_host
from eagle_swap.data import SampleSpec
from eagle_swap.errors import ConfigError, IncompatibleTowerError
from eagle_swap.inference import InferenceEngine
from eagle_swap.runtime import DeviceConfig
from eagle_swap.swap import SwapOperation, WeightSwitcher, inspect_tower
from eagle_swap.tower import find_blocks, get_block_index, open_tower
from eagle_swap.train import Recipe, train
from helpers.hosts import GENERIC_HOSTS, UNLISTED_HOSTS, get_tower, load_model, prepare_chat_inputs
from helpers.tiny_models import write_coco
from helpers.towers import copy_state_dict, find_differing_keys, write_tuned_tower
from helpers.train_steps import build_train_step
from helpers.training import CPU_OPTIONS, interrupt_training, read_tower_weights

ALL_HOSTS = [*GENERIC_HOSTS, *UNLISTED_HOSTS]
NATIVE_HOSTS = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "internvl", *UNLISTED_HOSTS]
IMAGE = Image.linear_gradient("L").convert("RGB").resize((72, 40))
QUESTION = "Is there a cat?"
# The learning rate changes no answer, so that the tower passes the acceptance check.
OVERRIDES = {"rank": 4, "batch": 2, "rate": 1e-5, "caption_tokens": 4}


@pytest.fixture(scope="module")
def mixed_size_path(tmp_path_factory):
    """A few images of two aspect ratios, which differ in shape at native resolution."""
    directory = tmp_path_factory.mktemp("mixed")
    first, second = (
        json.loads(write_coco(directory, count, size=size, seed=seed).read_text())
        for seed, (count, size) in enumerate([(8, (64, 48)), (8, (32, 72))])
    )
    first["images"] += [{**image, "id": image["id"] + 8} for image in second["images"]]
    first["annotations"] += [
        {**item, "id": item["id"] + 100, "image_id": item["image_id"] + 8} for item in second["annotations"]
    ]
    (directory / "instances.json").write_text(json.dumps(first))
    return directory / "instances.json"


@torch.no_grad()
def compute_logits(model, directory):
    inputs = prepare_chat_inputs(transformers.AutoProcessor.from_pretrained(directory), IMAGE, QUESTION)
    return model(**inputs.to(model.device)).logits[0, -1].cpu()


@pytest.mark.parametrize("host", ALL_HOSTS)
def test_train_writes_a_tower_that_swaps_in_memory_and_on_disk(get_model_directory, mixed_size_path, tmp_path, host):
    directory = get_model_directory(host)
    recipe = replace(Recipe.load("grounded"), **OVERRIDES)
    tower_path = train(directory, mixed_size_path, tmp_path / "eagle.pt", recipe=recipe, steps=2, **CPU_OPTIONS).tower
    assert inspect_tower(tower_path)["format"] == (2 if host in NATIVE_HOSTS else 1)

    model = load_model(directory)
    original_state, original_logits = copy_state_dict(model), compute_logits(model, directory)
    changed_names = find_differing_keys(original_state, copy_state_dict(patch(model, tower_path)))
    last_block = find_blocks(get_tower(model))[open_tower(tower_path).provenance.training["schedule"]["first_block"]]
    expected_weights = {module.weight for module in last_block.modules() if isinstance(module, torch.nn.Linear)}
    assert {model.get_parameter(name) for name in changed_names} == expected_weights
    tuned_logits = compute_logits(model, directory)
    assert not tuned_logits.equal(original_logits)

    output_directory = swap_on_disk(directory, tower_path, tmp_path / "swapped").out
    reloaded = load_model(output_directory)
    assert not find_differing_keys(copy_state_dict(model), copy_state_dict(reloaded))
    assert compute_logits(reloaded, output_directory).equal(tuned_logits)
    assert inspect_tower(output_directory)["training"] == inspect_tower(tower_path)["training"]
    assert not find_differing_keys(original_state, copy_state_dict(unpatch(model)))


@pytest.mark.parametrize("host", ALL_HOSTS)
def test_swap_checks_lineage_and_accepts_another_checkpoint(get_model_directory, tmp_path, host):
    directory = get_model_directory(host)
    tower_path = write_tuned_tower(directory, tmp_path / "eagle.pt", guided=True)
    unrelated_directory = get_model_directory(host, seed=1)
    for tower in (tower_path, directory):
        with pytest.raises(IncompatibleTowerError, match="descends from other weights"):
            swap_on_disk(unrelated_directory, tower, dry_run=True)

    # A sibling has the same tower, and its own connector and language model.
    model, sibling = load_model(directory), load_model(unrelated_directory)
    patch(sibling, model, force=True).save_pretrained(tmp_path / "sibling")
    for swap_into_sibling in (
        lambda: patch(load_model(tmp_path / "sibling"), tower_path),
        lambda: swap_on_disk(tmp_path / "sibling", tower_path, dry_run=True),
    ):
        with pytest.raises(IncompatibleTowerError, match="guidance of another host"):
            swap_into_sibling()

    patch(sibling, tower_path, force=True)
    del sibling.config.eagle_swap_provenance
    sibling.save_pretrained(tmp_path / "third-party")
    expected_state = copy_state_dict(patch(model, tower_path))
    assert not find_differing_keys(expected_state, copy_state_dict(patch(unpatch(model), tmp_path / "third-party")))
    output_directory = swap_on_disk(directory, tmp_path / "third-party", tmp_path / "swapped").out
    assert not find_differing_keys(expected_state, copy_state_dict(load_model(output_directory)))


@pytest.mark.parametrize("host", ALL_HOSTS)
def test_encoder_gradients_equal_those_of_the_host_with_and_without_the_cache(
    get_model_directory, mixed_size_path, host
):
    recipe = Recipe(guide=1, anchor=1)
    train_step, loader = build_train_step(get_model_directory(host), mixed_size_path, recipe, "cpu", tiles=True)
    encoder, processor = train_step.encoder, train_step.runner.processor
    batch = loader.load_batch([SampleSpec(0), SampleSpec(9)])
    model = load_model(get_model_directory(host)).cpu()
    token_id = processor.tokenizer.convert_tokens_to_ids("cat")
    for sample in batch.samples:
        inputs = prepare_chat_inputs(processor, train_step.dataset.load_image(sample.image_index), QUESTION)
        model(**inputs).logits[0, -1].log_softmax(dim=0)[token_id].backward()
    gradients = {name: parameter.grad for name, parameter in get_tower(model).named_parameters()}
    expected = open_tower(
        {
            name: torch.zeros_like(parameter) if gradients[name] is None else gradients[name]
            for name, parameter in get_tower(model).named_parameters()
        }
    ).weights
    engine = InferenceEngine(train_step.runner)
    frozen_calls = []
    frozen_layer = [module for module in encoder.get_blocks()[0].modules() if isinstance(module, torch.nn.Linear)][-1]
    frozen_layer.register_forward_hook(lambda *_: frozen_calls.append(None))

    for is_cached in (False, True):
        frozen_calls.clear()
        encoder.checkpointing = is_cached
        output = encoder(batch, "train")
        assert bool(frozen_calls) != is_cached
        torch.testing.assert_close(output.features.hidden_states, output.reference_features.hidden_states)
        torch.cat(
            engine.compute_log_probs(output.features, [QUESTION] * 2, [[torch.tensor([token_id])]] * 2)
        ).sum().backward()
        for name, layer in encoder.layers.items():
            assert (layer.weight.grad - expected[name]).norm() < 1e-3 * expected[name].norm()
        train_step.optimizer.zero_grad()


@pytest.mark.parametrize("host", GENERIC_HOSTS)
def test_recipe_guided_updates_every_trainable_layer(get_model_directory, mixed_size_path, host):
    recipe = replace(Recipe.load("guided"), rank=4)
    train_step, loader = build_train_step(get_model_directory(host), mixed_size_path, recipe, "cpu", tiles=True)
    original_weights = train_step.copy_weights()
    train_step.step([loader.load_batch([SampleSpec(0), SampleSpec(9, seed=(0, 1))])], 2, 1e-3)
    assert find_differing_keys(original_weights, train_step.copy_weights()) == list(original_weights)


def test_train_resumes_to_the_same_native_tower_in_bf16(get_model_directory, mixed_size_path, tmp_path):
    arguments = (get_model_directory("qwen3_vl"), mixed_size_path)
    recipe = replace(Recipe.load("grounded"), blocks=2, **OVERRIDES)
    options = {"recipe": recipe, "steps": 3, "device": "cpu", "precision": "bf16"}
    interrupt_training(*arguments, tmp_path / "resumed.pt", **options)
    towers = [train(*arguments, tmp_path / name, **options).last for name in ("resumed.pt", "uninterrupted.pt")]
    assert not find_differing_keys(*map(read_tower_weights, towers))


@pytest.mark.parametrize(
    ("recipe", "lender", "message"),
    [
        ("paper", None, "recipe `grounded` or `guided`"),
        ("guided", "clip", "without --lender"),
        (Recipe(guide=1, least_area=0.5), None, "`least_area`"),
    ],
)
def test_train_raises_for_a_recipe_that_a_native_tower_cannot_run(
    get_model_directory, mixed_size_path, tmp_path, recipe, lender, message
):
    options = {"recipe": recipe, "lender": lender and get_model_directory(lender), "steps": 1, **CPU_OPTIONS}
    with pytest.raises(ConfigError, match=message):
        train(get_model_directory("qwen2_vl"), mixed_size_path, tmp_path / "eagle.pt", **options)


@pytest.mark.parametrize("passes_runner", [True, False])
def test_weight_switcher_replays_the_inner_blocks_that_the_host_reads(get_model_directory, tmp_path, passes_runner):
    directory = get_model_directory("qwen3_vl")
    original = open_tower(directory).weights

    def keep_last_block(weights):
        weights.update({name: original[name] for name in weights if get_block_index(name) != 3})

    tower_path = write_tuned_tower(directory, tmp_path / "eagle.pt", edit=keep_last_block)
    reference = resolve_host(directory)
    runner = load_runner(reference, DeviceConfig.from_options(None, "fp32"))
    swap = SwapOperation(open_tower(tower_path), reference.adapter.open_checkpoint(reference).tower, 1.0, False)
    options = {"original_key": "before", "runner": runner if passes_runner else None}
    switcher = WeightSwitcher.from_swaps(runner.model, {"after": swap}, **options)
    logits = switcher.run_per_candidate(["before", "after"], lambda _: compute_logits(runner.model, directory))
    assert len(switcher.shared_blocks) == 3
    assert logits["after"].equal(compute_logits(patch(load_model(directory), tower_path), directory))
