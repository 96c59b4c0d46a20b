import json
import re
import shlex
import shutil

import pytest
from PIL import Image

from eagle_swap.data.download import download
from eagle_swap.data.survey import check_data
from eagle_swap.errors import EagleError
from eagle_swap.evaluate.tasks.builders import build_task
from eagle_swap.evaluate.tasks.pope_io import read_questions
from helpers.cli import run_command, run_json_command
from helpers.dataset_server import (
    CHAIR_PATH,
    IMAGE_IDS,
    POPE_PATH,
    create_zip,
    encode_corner_image,
    serve_dataset_files,
)


@pytest.fixture
def dataset_server(monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # skips the delay between retries
    with serve_dataset_files() as server:
        yield server


def test_download_recovers_from_truncation_server_errors_and_corruption(dataset_server, tmp_path):
    archive = "/openimages/v5/train-masks/train-masks-0.zip"
    dataset_server.faults = {
        archive: ["truncated", "unavailable", "truncated"],
        f"/train/{IMAGE_IDS[1]}.jpg": ["corrupted"],
    }
    assert check_data(download("open-images", tmp_path, mirror=dataset_server.url))["masks"] == 6
    assert [byte_range for path, byte_range in dataset_server.requests if path == archive] == [
        None,
        "bytes=50-",
        "bytes=50-",
        "bytes=100-",
    ]
    assert not list(tmp_path.rglob("*.partial"))


def test_download_extends_partial_dataset_without_repeating_requests(dataset_server, tmp_path):
    assert check_data(download("open-images", tmp_path, photos=2, mirror=dataset_server.url))["photos"] == 2
    assert not any("masks-f" in path for path, _ in dataset_server.requests)
    image_bytes = dataset_server.files.pop(f"/train/{IMAGE_IDS[2]}.jpg")
    result = run_json_command("data", "download", "open-images", "--out", tmp_path, "--mirror", dataset_server.url)
    assert result["unavailable"] == [f"{IMAGE_IDS[2]}.jpg"] and check_data(result["data"])["photos"] == 2
    assert re.search(rf"{IMAGE_IDS[2]}\.jpg.*404", (tmp_path / "train-unavailable.txt").read_text())
    dataset_server.files[f"/train/{IMAGE_IDS[2]}.jpg"] = image_bytes
    dataset_server.requests.clear()
    assert check_data(download("open-images", tmp_path, mirror=dataset_server.url))["photos"] == 3
    assert dataset_server.requests == [(f"/train/{IMAGE_IDS[2]}.jpg", None)]
    assert not (tmp_path / "train-unavailable.txt").exists()


def test_download_raises_when_server_is_down_for_one_image(dataset_server, tmp_path):
    dataset_server.faults = {f"/train/{IMAGE_IDS[0]}.jpg": ["unavailable"] * 4}
    with pytest.raises(EagleError, match="503"):
        download("open-images", tmp_path, mirror=dataset_server.url)


def test_download_writes_standard_coco_layout_and_keeps_existing_annotations(dataset_server, coco_path, tmp_path):
    dataset_server.files = {
        f"/val2017/{path.name}": path.read_bytes() for path in (coco_path.parent / "images").iterdir()
    }
    dataset_server.files["/annotations/annotations_trainval2017.zip"] = create_zip(
        {"annotations/instances_val2017.json": coco_path.read_bytes()}
    )
    summary = check_data(
        download("coco", tmp_path / "a", "validation", 5, dataset_server.url), sheet=tmp_path / "sheet.png"
    )
    assert (summary["photos"], sum(summary["classes"].values())) == (5, 15)
    assert Image.open(tmp_path / "sheet.png").height == 640
    existing_path = (
        shutil.copytree(tmp_path / "a" / "annotations", tmp_path / "b" / "annotations") / "instances_val2017.json"
    )
    with pytest.raises(EagleError, match="exists already"):
        download("coco", tmp_path / "b", "validation", 1, dataset_server.url)
    assert len(json.loads(existing_path.read_text())["images"]) == 5


def serve_pope(server, image_count):
    """Serve A-OKVQA's sets as indented arrays and COCO's as JSON Lines, as the authors do, on different images."""
    names = [f"COCO_val2014_{index:012}.jpg" for index in range(2 * image_count + 1)]
    server.files = {f"/val2014/{name}": encode_corner_image((8, 8), "RGB", "JPEG") for name in names}
    questions = [
        {"question_id": index + 1, "image": name, "text": "Is there a cat in the image?", "label": "yes"}
        for index, name in enumerate(names[:-1])
    ]
    for sampling in ("adversarial", "popular", "random"):
        array, lines = (
            json.dumps(questions[:image_count], indent=4),
            "\n".join(map(json.dumps, questions[image_count:])),
        )
        server.files[f"{POPE_PATH}/seem/aokvqa/aokvqa_pope_seem_{sampling}.json"] = array.encode()
        server.files[f"{POPE_PATH}/coco/coco_pope_{sampling}.json"] = lines.encode()
    return names


def test_download_pope_fetches_only_named_images_and_prints_working_command(
    dataset_server, get_model_directory, tmp_path
):
    names = serve_pope(dataset_server, 3)
    assert len(read_questions(download("pope", tmp_path, photos=1, mirror=dataset_server.url))) == 1

    output = run_command("data", "download", "pope", "--out", tmp_path, "--mirror", dataset_server.url).stdout

    assert sorted(path for path, _ in dataset_server.requests if "val2014" in path) == [
        f"/val2014/{name}" for name in names[:-1]
    ]
    assert [question.image for question in read_questions(tmp_path / "coco_pope_random.json")] == names[3:6]
    path_options = shlex.split(output.partition("--vit TOWER")[2])
    result = run_command("eval", "pope", "--model", get_model_directory("llava"), *path_options, "--max-new-tokens", 1)
    assert "3 questions" in result.stdout


def test_download_omits_unavailable_images_up_to_limit(dataset_server, tmp_path):
    names = serve_pope(dataset_server, 12)
    dataset_server.files[f"/val2014/{names[0]}"] = b"<html>not an image</html>"
    for name in names[1:10]:
        del dataset_server.files[f"/val2014/{name}"]
    questions = read_questions(download("pope", tmp_path / "a", mirror=dataset_server.url))
    assert [question.image for question in questions] == names[10:12]
    del dataset_server.files[f"/val2014/{names[10]}"]
    with pytest.raises(EagleError, match="More than 10 of 24 images are unavailable"):
        download("pope", tmp_path / "b", mirror=dataset_server.url)
    assert not list((tmp_path / "b").glob("*.json"))


def test_download_chair_fetches_images_that_evaluation_selects_from_complete_set(dataset_server, coco_path, tmp_path):
    content = json.loads(coco_path.read_text())
    captions = {"annotations": [{"image_id": image["id"], "caption": "A scene."} for image in content["images"]]}
    members = {"instances_val2017.json": coco_path.read_bytes(), "captions_val2017.json": json.dumps(captions)}
    dataset_server.files = {
        **{f"/val2017/{path.name}": path.read_bytes() for path in (coco_path.parent / "images").iterdir()},
        "/annotations/annotations_trainval2017.zip": create_zip({f"annotations/{n}": c for n, c in members.items()}),
        f"{CHAIR_PATH}/synonyms.txt": "\n".join(category["name"] for category in content["categories"]).encode(),
    }

    paths = run_json_command(
        "data", "download", "chair", "--out", tmp_path, "--photos", 4, "--mirror", dataset_server.url
    )

    options = {name: paths[name] for name in ("data", "synonyms", "images", "captions")}
    actual = build_task("chair", options)
    expected = build_task("chair", {**options, "data": coco_path, "images": coco_path.with_name("images"), "photos": 4})
    assert [request.id for request in actual.requests] == [request.id for request in expected.requests]
    assert actual.present_classes == expected.present_classes and len(list((tmp_path / "val2017").iterdir())) == 4
    with pytest.raises(EagleError, match="no train split"):
        download("chair", tmp_path, "train", mirror=dataset_server.url)
