"""Makes a fast tokenizer that transformers converted from `tokenizer.model` give the ids of sentencepiece."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any


def sort_merges_by_score(tokenizer: Any, sentencepiece_path: Path) -> None:
    """Order the BPE merges of `tokenizer` by the scores in `sentencepiece_path`, in place.

    transformers 5 orders them by token id. In Llama's vocabulary the runs of spaces have low ids but the lowest score,
    so indented text would get other ids than the model was trained on.
    """
    from sentencepiece import SentencePieceProcessor
    from tokenizers.models import BPE

    state = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    if state["type"] != "BPE":
        return
    processor = SentencePieceProcessor(model_file=str(sentencepiece_path))

    def get_priority(merge: tuple[str, ...]) -> tuple[float, int, int]:
        # Among equal scores sentencepiece merges the leftmost pair, which extends the longest left part.
        return processor.get_score(processor.piece_to_id("".join(merge))), len(merge[0]), len(merge[1])

    merges: list[Any] = [tuple(merge.split(" ") if isinstance(merge, str) else merge) for merge in state["merges"]]
    options = {key: state[key] for key in ("unk_token", "fuse_unk", "byte_fallback") if state.get(key)}
    tokenizer.backend_tokenizer.model = BPE(state["vocab"], sorted(merges, key=get_priority, reverse=True), **options)
