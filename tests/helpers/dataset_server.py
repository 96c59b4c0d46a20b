"""A loopback HTTP server with a three-image version of Open Images."""

import base64
import hashlib
import io
import json
import threading
import zipfile
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from PIL import Image

from eagle_swap.data.download import download

POPE_PATH = "/RUCAIBox/POPE/08d957b917e5a378a2f99d35b6293c536a66298b/output"
CHAIR_PATH = "/LisaAnne/Hallucination/6e4d33c4bedf6dfcd24c61bf527f40714717be47/data"
IMAGE_IDS = ["0000048549557964", "0a00000000000001", "f000000000000002"]
MASK_TABLE = "train-annotations-object-segmentation.csv"
CLASS_DESCRIPTIONS = (
    b"LabelName,DisplayName\n/m/01,Teddy bear\n/m/02,Cat\n/m/03,Bus\n/m/04,Animal\n/m/05,Tail\n/m/06,Toy\n"
)
LABEL_TABLE = "train-annotations-human-imagelabels-boxable.csv"
HIERARCHY = {
    "LabelName": "/m/root",
    "Subcategory": [
        {"LabelName": "/m/04", "Subcategory": [{"LabelName": "/m/02"}], "Part": [{"LabelName": "/m/05"}]},
        {"LabelName": "/m/06", "Subcategory": [{"LabelName": "/m/01"}]},
        {"LabelName": "/m/03"},
    ],
}
MASK_TABLE_HEADER = "MaskPath,ImageID,LabelName,BoxID,BoxXMin,BoxXMax,BoxYMin,BoxYMax,PredictedIoU,Clicks\n"


def encode_corner_image(size, mode, image_format):
    """Return an encoded image whose top left quarter is white."""
    image, file = Image.new(mode, size), io.BytesIO()
    image.paste("white", (0, 0, size[0] // 2, size[1] // 2))
    image.save(file, image_format)
    return file.getvalue()


def create_zip(members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def build_open_images_files():
    """Return the content of Open Images' files by URL path."""
    masks = {
        f"{image_id}_m01_{box}.png": (image_id, label)
        for box, label in enumerate(["/m/01", "/m/02"])
        for image_id in IMAGE_IDS
    }
    rows = "".join(
        f"{name},{image_id},{label},b,0,1,0,1,0.9,0.1 0.2 1;0.3 0.4 0\n" for name, (image_id, label) in masks.items()
    )
    labels = f"ImageID,Source,LabelName,Confidence\n{IMAGE_IDS[0]},verification,/m/03,1\n"
    rotations = f'ImageID,Title,Rotation\n{IMAGE_IDS[0]},"a, b",90.0\n{IMAGE_IDS[1]},c,\n{IMAGE_IDS[2]},d,nan\n'
    return {
        "/openimages/v7/oidv7-class-descriptions-boxable.csv": CLASS_DESCRIPTIONS,
        "/openimages/2018_04/train/train-images-boxable-with-rotation.csv": rotations.encode(),
        "/openimages/2018_04/bbox_labels_600_hierarchy.json": json.dumps(HIERARCHY).encode(),
        f"/openimages/v5/{LABEL_TABLE}": labels.encode(),
        f"/openimages/v5/{MASK_TABLE}": (MASK_TABLE_HEADER + rows).encode(),
        **{f"/train/{image_id}.jpg": encode_corner_image((48, 64), "RGB", "JPEG") for image_id in IMAGE_IDS},
        **{
            f"/openimages/v5/train-masks/train-masks-{digit}.zip": create_zip(
                {name: encode_corner_image((120, 160), "1", "PNG") for name in masks if name[0] == digit}
            )
            for digit in "0f"
        },
    }


@contextmanager
def serve_dataset_files():
    """Serve `files` with range support and Google's MD5 header. `faults[path]` lists one fault per request."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests.append((self.path, self.headers["Range"]))
            fault = (server.faults.get(self.path) or [None]).pop(0)
            if self.path not in server.files or fault == "unavailable":
                return self.send_error(503 if fault else 404)
            content, start = server.files[self.path], int((self.headers["Range"] or "bytes=0-")[6:-1])
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", str(len(content) - start))
            self.send_header("x-goog-hash", "md5=" + base64.b64encode(hashlib.md5(content).digest()).decode())
            self.end_headers()
            self.wfile.write(
                {"truncated": content[start : start + 50], "corrupted": content[start:][::-1]}.get(
                    fault, content[start:]
                )
            )

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files = build_open_images_files()
        server.faults = {}
        server.requests = []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def write_open_images(directory):
    """Download the files of `build_open_images_files` from a loopback server, and return `directory`."""
    with serve_dataset_files() as server:
        return download("open-images", directory, mirror=server.url).parent
