import math

import numpy as np
import pytest
import torch
from PIL import Image

from eagle_swap.data import SampleSpec
from eagle_swap.inference import ClassWords
from eagle_swap.inference.class_words import Word
from eagle_swap.train import Recipe
from eagle_swap.train.losses import LossInputs
from eagle_swap.train.losses.caption import compute_caption_loss
from helpers.hosts import PROMPTABLE_HOSTS, compute_reference_logits
from helpers.tiny_models import write_coco
from helpers.train_steps import build_train_step

SINGLE_TOKEN_CLASSES = ["cat", "dog", "bus", "cup", "bear", "light"]


def compute_reference_loss(logits, reference_logits, caption, present_ids, absent_ids):
    """Return the loss and the expected wrong and right mentions, token by token, for names of one token."""
    total = total_weight = wrong_count = right_count = unlikelihood = 0
    for position, (probs, reference_row) in enumerate(zip(logits.softmax(dim=1), reference_logits)):
        new_present_ids, new_absent_ids = (list(ids - set(caption[:position])) for ids in (present_ids, absent_ids))
        target_logits = reference_row.clone()
        target_logits[new_present_ids] += 1.5
        target_logits[list(absent_ids)] -= 4
        target = target_logits.softmax(dim=0)
        weight = 1 + 10 * reference_row.softmax(dim=0)[list(present_ids | absent_ids)].sum()
        total, total_weight = total + weight * (target * (target / probs).log()).sum(), total_weight + weight
        wrong_count, right_count = wrong_count + probs[new_absent_ids].sum(), right_count + probs[new_present_ids].sum()
        unlikelihood = unlikelihood - (1 - probs[new_absent_ids].sum()).log()
    return torch.stack([total / total_weight + 0.7 * unlikelihood, wrong_count, right_count])


@pytest.mark.parametrize(("host", "tiles"), [*((host, False) for host in PROMPTABLE_HOSTS), ("idefics3", True)])
@torch.no_grad()
def test_caption_loss_equals_a_reference_on_transformers(get_model_directory, tmp_path, monkeypatch, host, tiles):
    # In the host's own forward pass, a sampled image token would count as a placeholder.
    monkeypatch.setattr("eagle_swap.adapters.ModelRunner.eos_token_ids", [2, 4])
    coco_path = write_coco(tmp_path, 6, SINGLE_TOKEN_CLASSES)
    recipe = Recipe(caption=1, caption_tokens=24, caption_unlikelihood=0.7)
    train_step, _ = build_train_step(get_model_directory(host), coco_path, recipe, "cpu")
    runner, dataset, loss = train_step.runner, train_step.dataset, train_step.losses["caption"]
    samples = [SampleSpec(index, seed=(0, index)) for index in range(2)]
    batch = train_step.build_loader(dataset, training=True, split_tiles=tiles).load_batch(samples)
    assert (len(batch.pixels) > 2) == tiles
    # Inverted images give features that differ from the reference features, and that the host can also compute.
    images = [Image.open(dataset.get_image_path(index)) for index in range(2)]
    inverted_images = [image.point(lambda value: 255 - value) for image in images]
    features = runner.encode_images([runner.preprocess_image(image, split_tiles=tiles) for image in inverted_images])
    reference_features = train_step.encoder(batch, "train").reference_features
    output = loss(LossInputs(batch, features, features, reference_features))

    options = {"do_image_splitting": tiles} if host in ("idefics3", "smolvlm") else {}
    class_ids = np.array(runner.tokenizer.convert_tokens_to_ids(dataset.classes))
    expected = torch.zeros(3)
    for index, (prompt, caption) in enumerate(zip(*loss.sample_captions(reference_features, samples))):
        logits = [
            compute_reference_logits(runner, image, prompt, caption, **options)
            for image in (inverted_images[index], images[index])
        ]
        present_ids = set(class_ids[dataset.present(index)].tolist())
        expected += compute_reference_loss(*logits, caption, present_ids, set(class_ids.tolist()) - present_ids)
    actual = torch.stack([output.loss, output.metrics["wrong_mentions"], output.metrics["right_mentions"]])
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5)


def test_compute_caption_loss_shifts_a_shared_token_by_its_completions():
    words = [Word((0, 1), (0,)), Word((0, 2), (1,))]
    class_words = ClassWords(words, {(0,): 0, (0, 1): math.log(0.5), (0, 2): math.log(0.2)})
    logits = torch.zeros(1, 3, requires_grad=True)
    is_present = np.array([True, False])
    output = compute_caption_loss(
        logits, logits.detach(), class_words.find_candidates([]), is_present, ~is_present, bonus=1, penalty=2
    )
    output.loss.backward()
    target = torch.tensor([0.5 * math.exp(1) + 0.2 * math.exp(-2) + 0.3, 1, 1])
    torch.testing.assert_close(logits.grad[0], 1 / 3 - target / target.sum())
    assert output.metrics["right_mentions"].item() == pytest.approx(0.5 / 3)
    assert output.metrics["wrong_mentions"].item() == pytest.approx(0.2 / 3)


@pytest.mark.parametrize(("caption", "wrong_logit"), [([], 0.0), ([], 200.0), ([1], 0.0)])
def test_compute_caption_loss_has_a_finite_unlikelihood_of_first_mentions_only(caption, wrong_logit):
    candidates = ClassWords([Word((1,), (0,))], {}).find_candidates(caption)
    logits = torch.tensor([[0, wrong_logit]] * (len(caption) + 1), requires_grad=True)
    masks = np.array([False]), np.array([True])
    output = compute_caption_loss(
        logits, logits.detach(), candidates, *masks, bonus=0, penalty=0, unlikelihood_weight=2
    )
    output.loss.backward()
    assert output.loss.item() == pytest.approx(2 * math.log(1000 if wrong_logit else 2), rel=1e-4)
    assert logits.grad.isfinite().all() and logits.grad[1:].abs().sum() < 1e-6


def test_caption_loss_is_zero_for_the_original_tower_without_shifts(get_model_directory, coco_path):
    recipe = Recipe(caption=1, caption_bonus=0, caption_penalty=0)
    train_step, loader = build_train_step(get_model_directory("llava"), coco_path, recipe, "cpu")
    output = train_step.backward([loader.load_batch([SampleSpec(0)])], 1)
    assert output.losses["caption"] == pytest.approx(0, abs=1e-6)
    assert output.metrics["wrong_mentions"] == pytest.approx(output.metrics["original_wrong_mentions"])


def test_classify_words_never_marks_a_head_noun_as_absent(get_model_directory, coco_path):
    train_step, _ = build_train_step(get_model_directory("llava"), coco_path, Recipe(caption=1), "cpu")
    loss, dataset = train_step.losses["caption"], train_step.dataset
    texts = np.array([train_step.runner.tokenizer.decode(word.token_ids) for word in loss.class_words.words])
    for index in range(8):
        labels = dataset.present(index).tolist()
        names = {dataset.classes[label] for label in labels}
        is_present, is_absent = loss.classify_words(SampleSpec(index), labels)
        assert set(texts[is_present]) == names | {name.split()[-1] for name in names}
        assert set(texts[is_absent]) == set(dataset.classes) - names


@pytest.mark.parametrize(
    ("setting", "metric", "expected_sign"),
    [
        ({"caption_bonus": 1.5}, "right_mentions", 1),
        ({"caption_penalty": 4}, "wrong_mentions", -1),
        ({"caption_unlikelihood": 1}, "wrong_mentions", -1),
    ],
)
def test_caption_loss_moves_the_mentions_in_the_direction_of_each_term(
    get_model_directory, coco_path, setting, metric, expected_sign
):
    recipe = Recipe(caption=1, caption_bonus=0, caption_penalty=0, caption_tokens=8, rank=16, eps=1e-9)
    recipe = recipe.with_overrides(setting)
    train_step, loader = build_train_step(get_model_directory("llava"), coco_path, recipe, "cpu")
    batch = loader.load_batch(SampleSpec(index, seed=(0, index)) for index in range(4))
    first, *_, last = (train_step.step([batch], 4, 3e-3) for _ in range(12))
    assert last.losses["caption"] < first.losses["caption"]
    assert last.metrics[f"original_{metric}"] == pytest.approx(first.metrics[metric])
    assert np.sign(last.metrics[metric] - first.metrics[metric]) == expected_sign
