"""Interrupted runs of `retrain-llava` 0.1.0 under DeepSpeed and FSDP. The README beside the archives describes them."""

import json
import shutil
import tarfile
from pathlib import Path

_RELEASED_DIRECTORY = Path(__file__).parents[1] / "released" / "format-1"
_ARCHIVE_DIRECTORY = _RELEASED_DIRECTORY / "retrain-sharded"
RELEASED_LOSSES = json.loads((_ARCHIVE_DIRECTORY / "losses.json").read_text())


def extract_released_run(name, directory):
    """Put the inputs and the checkpoint of the run `name` in `directory`. Return the options that resume it."""
    shutil.copytree(_RELEASED_DIRECTORY / "retrain", directory, dirs_exist_ok=True)
    # The stored path is relative to the working directory.
    (directory / "projector" / "config.json").write_text(json.dumps({"mm_vision_tower": str(directory / "tower")}))
    with tarfile.open(_ARCHIVE_DIRECTORY / f"{name}.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    paths = {"tower": "tuned", "data": "records.json", "images": "images", "out": "out"}
    paths.update(language_model="language", projector="projector")
    options = {"tune": name.partition("-")[0], "max_length": 300, "batch": 2, "epochs": 3, "rate": 1e-2}
    options.update(codebase="transformers", device="cpu", precision="fp32")
    return {**{key: directory / path for key, path in paths.items()}, **options}
