"""The baseline's run in guided.py: a recipe's losses on transformers, timm and galore-torch, written the usual way.

Every prompt or class name is a sequence of its own in a padded batch, the language model returns the logits of all
positions, and captions come from `generate`. The tower runs once per image, and its frozen blocks are shared with the
reference features. The samples, prompts and loss formulas are eagle-swap's, so that the loss curves are comparable.

Takes a `GuidedConfig` as JSON, and prints its measurements as JSON.
"""

from __future__ import annotations

import copy
import json
import sys
from collections.abc import Sequence
from typing import Any

import torch
from common import HAS_GPU, get_peak_memory_gb, read_clock, release_memory
from guided_config import GuidedConfig
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from train_baseline import import_galore_adamw

from eagle_swap.adapters import EncodedImages
from eagle_swap.base_model import BaseModelComponents
from eagle_swap.data import BatchLoader, ImageBatch
from eagle_swap.inference import InferenceEngine, ResponseQuery
from eagle_swap.inference.generation import TextGenerator
from eagle_swap.runtime import DeviceConfig
from eagle_swap.tower import build_timm_model, embed_patches
from eagle_swap.train.losses import LossContext, LossInputs, get_loss_class
from eagle_swap.train.optim.lr_schedule import compute_learning_rate
from eagle_swap.train.planner import choose_trainable_blocks
from eagle_swap.train.sampler import DeterministicSampler

# Images per micro-batch and checkpointing of the language model, fastest first. The first that fits is used.
GPU_SETTINGS = ((16, False), (8, False), (4, False), (2, False), (1, False), (1, True))
CPU_SETTINGS = ((1, False),)


class UnpackedGenerator(TextGenerator):
    """Decodes with the language model's `generate`."""

    uses_prefix_packing = False


class BaselineEngine(InferenceEngine):
    """Computes what the losses ask for from the full logits of one sequence per prompt."""

    def __init__(self, engine: InferenceEngine) -> None:
        super().__init__(engine.runner, engine.config)
        self.generator = UnpackedGenerator(engine.runner, engine.config.max_new_tokens)

    def compute_query_logits(self, encoded: EncodedImages, queries: Sequence[ResponseQuery]) -> list[Tensor]:
        images = encoded.select([query.image_index for query in queries])
        prompts = self._embed_prompts(images, [[query.prompt] for query in queries])
        responses = [
            [query.response_prefix_ids.tolist() + ids.tolist() for ids in query.responses] or [[]] for query in queries
        ]
        pairs = [(prompt, ids) for prompt, alternatives in zip(prompts, responses) for ids in alternatives]
        sequence_logits = iter(self._compute_logits(*zip(*pairs)))
        query_logits = []
        for query, alternatives in zip(queries, responses):
            rows = [next(sequence_logits)[len(query.response_prefix_ids) :] for _ in alternatives]
            query_logits.append(torch.cat([rows[0][:1], *(row[1:] for row in rows)]))
        return query_logits

    def _embed_prompts(self, encoded: EncodedImages, prompts: Sequence[Sequence[str]]) -> list[Tensor]:
        groups = self.runner.build_prompt_groups(encoded, prompts)
        return [torch.cat([group.prefix, suffix]) for group in groups for suffix in group.suffixes]

    def _compute_logits(self, prompts: Sequence[Tensor], responses: Sequence[Sequence[int]]) -> list[Tensor]:
        """Return the logits before each token of each response, and after its last. Right padding needs no mask."""
        sequences = [
            torch.cat([prompt, self.runner.embed_tokens(torch.tensor(ids, dtype=torch.long))])
            for prompt, ids in zip(prompts, responses)
        ]
        self.runner.decoder.train(torch.is_grad_enabled())  # transformers checkpoints only in training mode
        inputs_embeds = pad_sequence(sequences, batch_first=True)
        logits = self.runner.language_model(inputs_embeds=inputs_embeds, use_cache=False).logits
        self.runner.decoder.eval()
        return [rows[len(prompt) - 1 : len(sequence)] for rows, prompt, sequence in zip(logits, prompts, sequences)]


class BaselineTower(nn.Module):
    """A timm tower whose matrices in `blocks` are trainable, and a frozen copy of those blocks."""

    def __init__(self, base: BaseModelComponents, blocks: range) -> None:
        super().__init__()
        self.preprocessing = base.preprocessing
        self.network = build_timm_model(base.weights, base.architecture, base.numerics, base.preprocessing.image_size)
        self.frozen_blocks = self.network.blocks[: blocks.start]
        self.tuned_blocks = self.network.blocks[blocks.start : base.active_block_count]
        self.reference_blocks = copy.deepcopy(self.tuned_blocks)
        self.matrices = [weight.requires_grad_() for weight in self.tuned_blocks.parameters() if weight.ndim == 2]

    def forward(self, batch: ImageBatch) -> LossInputs:
        hidden_states = self.frozen_blocks(embed_patches(self.network, batch.pixels, self.preprocessing))
        features, reference_features = (
            EncodedImages.from_tiles(batch.images, blocks(hidden_states))
            for blocks in (self.tuned_blocks, self.reference_blocks)
        )
        return LossInputs(batch, features, features, reference_features)

    def compute_cosine_distance(self, features: EncodedImages, reference_features: EncodedImages) -> Tensor:
        tokens = (self.network.norm(torch.cat(encoded.hidden_states)) for encoded in (features, reference_features))
        return 1 - functional.cosine_similarity(*tokens, dim=-1).mean(dim=1)


def build_losses(context: LossContext) -> dict[str, nn.Module]:
    """Return the recipe's losses, with a `BaselineEngine` in place of each engine that they or their members hold."""
    losses = {name: get_loss_class(name)(context) for name in context.recipe.loss_weights}
    for loss in losses.values():
        for owner in (loss, *vars(loss).values()):
            if type(getattr(owner, "engine", None)) is InferenceEngine:
                owner.engine = BaselineEngine(owner.engine)
    return losses


def measure_training(config: GuidedConfig) -> dict[str, Any]:
    """Train, and return the seconds and loss of each step and the peak memory."""
    device_config = DeviceConfig.from_options()
    recipe, split = config.build_recipe(), config.load_split()
    dataset, image_indices = split.train_dataset, split.train_indices
    base, runner = config.load_host(device_config)
    tower = BaselineTower(base, choose_trainable_blocks(recipe, base, len(image_indices), device_config))
    tower.to(device_config.device)
    losses = build_losses(LossContext(recipe, dataset, image_indices, tower, runner))
    galore_options = {"rank": recipe.rank, "update_proj_gap": recipe.refresh, "scale": recipe.scale, "proj_type": "std"}
    optimizer = import_galore_adamw()(
        [{"params": tower.matrices, "weight_decay": recipe.decay, **galore_options}],
        betas=(recipe.beta1, recipe.beta2),
        eps=recipe.eps,
        no_deprecation_warning=True,
    )
    preprocess_image = runner.build_image_preprocessor(split_tiles=False)
    loader = BatchLoader(dataset, base.architecture, base.preprocessing, preprocess_image)
    samples = list(
        DeterministicSampler(dataset, image_indices, recipe).iter_samples(range(config.step_count * config.batch_size))
    )

    def accumulate_gradient(batch: ImageBatch) -> Tensor:
        with device_config.autocast():
            inputs = tower(batch.to(device_config.device))
            loss = sum(weight * losses[name](inputs).loss for name, weight in recipe.loss_weights.items())
        (loss / config.batch_size).backward()
        return loss.detach() / config.batch_size

    def train_steps(micro_batch_size: int) -> dict[str, Any]:
        groups = (samples[start : start + micro_batch_size] for start in range(0, len(samples), micro_batch_size))
        batches = loader.iter_batches(groups, device_config.num_workers, pin_memory=HAS_GPU)
        step_seconds, step_losses = [], []
        for step in range(config.step_count):
            start_time = read_clock()
            optimizer.param_groups[0]["lr"] = compute_learning_rate(
                step, peak_learning_rate=recipe.rate, warmup_steps=0, total_steps=config.step_count
            )
            loss = sum(accumulate_gradient(next(batches)) for _ in range(config.batch_size // micro_batch_size))
            torch.nn.utils.clip_grad_norm_(tower.matrices, recipe.clip)
            optimizer.step()
            optimizer.zero_grad()
            step_losses.append(float(loss))
            step_seconds.append(read_clock() - start_time)
        return {"step_seconds": step_seconds, "losses": step_losses, "peak_gb": get_peak_memory_gb()}

    initial_matrices = [matrix.detach().clone() for matrix in tower.matrices]
    for micro_batch_size, checkpointing in GPU_SETTINGS if HAS_GPU else CPU_SETTINGS:
        if config.batch_size % micro_batch_size:
            continue
        if checkpointing:
            runner.language_model.gradient_checkpointing_enable()
        try:
            results = train_steps(micro_batch_size)
            return {**results, "micro_batch_size": micro_batch_size, "checkpointing": checkpointing}
        except torch.cuda.OutOfMemoryError:
            optimizer.zero_grad()
            optimizer.state.clear()
        for matrix, initial_matrix in zip(tower.matrices, initial_matrices):
            matrix.detach().copy_(initial_matrix)
        release_memory()
    raise SystemExit("The baseline runs out of memory on one image, with activation checkpointing.")


if __name__ == "__main__":
    print(json.dumps(measure_training(GuidedConfig.from_json(sys.argv[1]))))
