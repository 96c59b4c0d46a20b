import pytest
import torch

from eagle_swap.data import SampleSpec
from eagle_swap.train import Recipe
from eagle_swap.train.losses import LossInputs
from helpers.train_steps import build_train_step

SAMPLES = [SampleSpec(index, seed=(0, index)) for index in range(3)]


@pytest.mark.parametrize("host", ["llava", "instructblip-t5"])
def test_prepared_losses_equal_separate_ones_in_value_and_gradient(get_model_directory, coco_path, host):
    train_step, loader = build_train_step(get_model_directory(host), coco_path, Recipe.load("captions"), "cpu")
    batch = loader.load_batch(SAMPLES)
    train_step.step([batch], len(SAMPLES), 3e-2)
    encoded = train_step.encoder(batch, "train")

    def create_inputs():
        return LossInputs(batch, encoded.features, encoded.final_features, encoded.reference_features)

    shared_inputs = create_inputs()
    for loss in train_step.losses.values():
        loss.prepare(shared_inputs)
    shared = torch.stack([loss(shared_inputs).loss for loss in train_step.losses.values()])
    separate = torch.stack([loss(create_inputs()).loss for loss in train_step.losses.values()])

    assert (shared > 0).all()
    torch.testing.assert_close(shared, separate, atol=1e-5, rtol=1e-4)
    gradients = [torch.autograd.grad(losses.sum(), encoded.features.hidden_states) for losses in (shared, separate)]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)


def test_backward_runs_one_differentiable_pass_for_all_host_losses(get_model_directory, coco_path):
    train_step, loader = build_train_step(get_model_directory("llava"), coco_path, Recipe.load("captions"), "cpu")
    is_differentiable = []
    with train_step.runner.decoder.norm.register_forward_hook(
        lambda _, __, output: is_differentiable.append(output.requires_grad)
    ):
        losses = train_step.backward([loader.load_batch(SAMPLES)], len(SAMPLES)).losses
    assert {"guide", "presence", "caption", "kl"} <= set(losses)
    assert sum(is_differentiable) == 1
