from dataclasses import replace

import pytest
import torch

from eagle_swap.data import SampleSpec
from eagle_swap.errors import ConfigError
from eagle_swap.train import Recipe
from eagle_swap.train.feature_cache import FeatureCache
from helpers.hosts import DEVICE
from helpers.out_of_memory import limit_image_count
from helpers.train_steps import build_train_step

ALL_LOSSES = Recipe(
    guide=1, contrastive=1, sigmoid=1, anchor=10, kl=1, tune_text=True, supervise="both", rank=4, eps=1e-3
)


@pytest.fixture
def build_step(get_model_directory, coco_path):
    def build(recipe=ALL_LOSSES):
        return build_train_step(
            get_model_directory("idefics3"), coco_path, recipe, lender=get_model_directory("siglip")
        )

    return build


def run_steps(train_step, loader, steps, micro_batch_size=6):
    for step in steps:
        samples = [SampleSpec(index, mirrored=step % 2 == 1, seed=(step, index)) for index in range(6)]
        batches = [loader.load_batch(samples[i : i + micro_batch_size]) for i in range(0, 6, micro_batch_size)]
        train_step.step(batches, 6, 1e-2, micro_batch_size)
    return train_step.copy_weights()


@pytest.mark.parametrize("variant", ["micro_batches", "uncached", "checkpointed", "fused", "compiled"])
def test_step_gives_the_same_weights_on_every_code_path(build_step, variant):
    train_step, loader = build_step()
    encoder = train_step.encoder
    encoder.checkpointing = variant == "checkpointed"
    if variant == "uncached":
        encoder.cache = FeatureCache(max_bytes=0)
    elif variant == "fused":
        for block in encoder.get_blocks():
            block.attn.fused_attn = not block.attn.fused_attn
    elif variant == "compiled":  # on a CPU, code generation takes minutes, so only tracing is tested
        encoder.compile_block("inductor" if DEVICE == "cuda" else "aot_eager")
    weights = run_steps(train_step, loader, range(4), 2 if variant == "micro_batches" else 6)
    expected = run_steps(*build_step(), range(4))
    torch.testing.assert_close(weights, expected, atol=2e-4 if DEVICE == "cuda" else 2e-5, rtol=0)


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_step_halves_the_micro_batch_and_gives_the_same_weights_when_out_of_memory(build_step, phase):
    train_step, loader = build_step()
    run_steps(train_step, loader, range(1))
    with limit_image_count(2, phase):
        weights = run_steps(train_step, loader, range(1, 3))
    assert train_step.splitter.max_size == 2 and not train_step.encoder.checkpointing
    expected = run_steps(*build_step(), range(3))
    torch.testing.assert_close(weights, expected, atol=2e-4 if DEVICE == "cuda" else 2e-5, rtol=0)


def test_step_raises_and_keeps_the_weights_when_the_text_encoder_is_out_of_memory(build_step):
    train_step, loader = build_step()
    expected = run_steps(train_step, loader, range(1))
    with limit_image_count(0, "forward", "TextEncoder"), pytest.raises(ConfigError, match="of one image"):
        run_steps(train_step, loader, [1])
    torch.testing.assert_close(train_step.copy_weights(), expected, atol=0, rtol=0)


def test_step_raises_instead_of_dropping_images_when_the_loader_is_out_of_memory(build_step):
    train_step, loader = build_step()

    def iter_batches():
        yield loader.load_batch([SampleSpec(0), SampleSpec(1)])
        torch.empty(2**60, dtype=torch.uint8)

    with pytest.raises(ConfigError, match="while loading images"):
        train_step.step(iter_batches(), 4, 1e-3)


def test_load_checkpoint_tensors_resumes_training(build_step):
    train_step, loader = build_step()
    run_steps(train_step, loader, range(1))
    tensors = train_step.get_checkpoint_tensors()
    assert {name.partition(".")[0] for name in tensors} == {"weight", "mean", "square", "basis", "steps"}
    resumed_step, _ = build_step()
    resumed_step.load_checkpoint_tensors(tensors)
    torch.testing.assert_close(run_steps(resumed_step, loader, [1]), run_steps(train_step, loader, [1]))


def test_losses_hold_neither_the_host_nor_the_encoder_as_submodules(build_step):
    train_step, _ = build_step()
    assert not any(list(loss.children()) or loss.state_dict() for loss in train_step.losses.values())
    assert not set(train_step.encoder.parameters()) & set(train_step.runner.model.parameters())


def test_encoder_matches_the_host_on_five_tiles(build_step):
    train_step, _ = build_step()
    loader = train_step.build_loader(train_step.dataset, training=True, split_tiles=True)
    batch = loader.load_batch([SampleSpec(0), SampleSpec(1)]).to(train_step.device_config.device)
    expected = train_step.runner.encode_images(batch.images).hidden_states
    assert [len(states) for states in expected] == [5, 5]
    for _ in range(2):  # the second call reads the cache
        for encoded in train_step.encoder(batch, "train"):
            torch.testing.assert_close(encoded.hidden_states, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("loss_name", ["guide", "contrastive", "sigmoid", "anchor", "kl"])
def test_every_loss_has_a_gradient_for_each_of_five_tiles(build_step, loss_name):
    train_step, _ = build_step()
    loader = train_step.build_loader(train_step.dataset, training=True, split_tiles=True)
    run_steps(train_step, loader, range(1))  # the regularizers have no gradient at the original weights
    train_step.loss_weights = {name: float(name == loss_name) for name in train_step.loss_weights}
    gradients = []

    def record_gradient(encoder, inputs, output):
        output.features.hidden_states[0].register_hook(gradients.append)

    train_step.encoder.register_forward_hook(record_gradient)
    train_step.backward([loader.load_batch([SampleSpec(0)])], 1)
    assert gradients[0].flatten(1).any(dim=1).tolist() == [True] * 5


def test_backward_sums_over_images_with_different_tile_counts(build_step):
    train_step, loader = build_step()
    tiled, untiled = (train_step.runner.build_image_preprocessor(split_tiles=value) for value in (True, False))
    samples = [replace(loader, preprocess_image=function)[SampleSpec(0)] for function in (untiled, tiled)]
    run_steps(train_step, loader, range(1))
    batch = loader.collate_samples(samples)
    assert batch.tile_counts == [1, 5]
    expected = train_step.backward([loader.collate_samples([sample]) for sample in samples], 2).losses
    assert train_step.backward([batch], 2).losses == pytest.approx(expected, abs=1e-4)


def test_build_loader_uses_the_processor_only_for_validation_when_crops_are_random(build_step):
    train_step, loader = build_step(replace(ALL_LOSSES, least_area=0.5))
    assert loader.preprocess_image is None
    assert train_step.build_loader(train_step.dataset, training=False).preprocess_image is not None
    assert train_step.step([loader.load_batch([SampleSpec(0, area=0.6)])], 1, 1e-3).update.skip_reason is None
    with pytest.raises(ConfigError, match="split_tiles"):
        train_step.build_loader(train_step.dataset, training=True, split_tiles=True)


def test_constructor_rejects_a_loss_whose_host_is_missing(get_model_directory, coco_path):
    with pytest.raises(ConfigError, match="`guide` needs a host"):
        build_train_step(get_model_directory("clip"), coco_path, Recipe(guide=1))
