"""Lists, decodes and validates image files."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Callable, TypeVar

from PIL import Image, UnidentifiedImageError

from ..errors import DataError
from ..utils import (
    create_progress_bar,
    format_count,
    format_truncated_list,
    get_pillow_version,
    logger,
    summarize_exception,
)
from .bit_depth import check_16_bit_color, convert_to_8_bit, has_16_bit_color

MAX_PIXELS = 150_000_000
# Each thread holds one decoded image.
DECODER_THREAD_COUNT = min(8, os.cpu_count() or 1)
FORMAT_1_EXTENSIONS = frozenset({".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff"})
_VALIDATION_BATCH_SIZE = 1000
_MAX_LISTED_ERRORS = 20
# Pillow registers these too, but they hold icons, video, arrays or drawings. Decoding EPS would run Ghostscript.
_NON_IMAGE_FORMATS = {"BUFR", "CUR", "EPS", "FLI", "GRIB", "HDF5", "ICNS", "ICO", "IPTC", "MPEG", "WMF"}
_OPTIONAL_EXTENSIONS = (".avif", ".heic", ".heif", ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".dcm", ".exr")
_EXIF_ORIENTATION_TAG = 0x0112
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Width and height in pixels.
Size = tuple[int, int]
Item = TypeVar("Item")


class InvalidImageError(DataError):
    """One image, or one of its masks, cannot be used. The message names the file."""


@contextmanager
def open_image(path: Path, description: str) -> Iterator[Image.Image]:
    """Open a file without decoding it. An error in the block becomes an `InvalidImageError` that names the file.

    Args:
        path: The file.
        description: `image` or `mask`, for error messages.
    """
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"{image.width} x {image.height} exceeds the limit of {MAX_PIXELS:,} pixels")
            yield image
    except FileNotFoundError as error:
        raise InvalidImageError(f"{path}: the {description} is missing") from error
    except UnidentifiedImageError as error:
        variant = ", such as a floating-point or 32-bit color TIFF" if path.suffix.lower() in (".tif", ".tiff") else ""
        raise InvalidImageError(
            f"{path}: the {description} cannot be read (it is damaged, or in a format that Pillow "
            f"{get_pillow_version()} does not decode{variant})"
        ) from error
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InvalidImageError(f"{path}: the {description} cannot be read ({summarize_exception(error)})") from error


def load_image(path: Path) -> Image.Image:
    """Decode an image to upright 8-bit RGB, with any transparency composited on white.

    Raises:
        InvalidImageError: If the file is missing, damaged or too large, or its value range is unknown.
    """
    return apply_transpose(*load_image_with_orientation(path))


def load_image_with_orientation(path: Path) -> tuple[Image.Image, Image.Transpose | None]:
    """Return the RGB pixels as they are stored, and the transpose that makes them upright."""
    with open_image(path, "image") as image:
        is_16_bit_color = has_16_bit_color(image)
        image.load()
        if is_16_bit_color:
            check_16_bit_color(image)
        return _convert_to_rgb(image), get_exif_transpose(image)


def convert_to_upright_rgb(image: Image.Image) -> Image.Image:
    """Return what `load_image` would for a file of `image`, whose pixels and metadata are not modified.

    Raises:
        InvalidImageError: If `image` cannot be decoded, is empty or too large, or its value range is unknown.
    """
    try:
        if not 0 < image.width * image.height <= MAX_PIXELS:
            raise ValueError(f"{image.width} x {image.height} is not between 1 and {MAX_PIXELS:,} pixels")
        image.load()
        return apply_transpose(_convert_to_rgb(image), get_exif_transpose(image))
    except (OSError, ValueError, SyntaxError, AssertionError) as error:  # Pillow asserts that the file is open
        name = getattr(image, "filename", "") or "A PIL image"
        raise InvalidImageError(
            f"{name}: the image cannot be read ({summarize_exception(error)}). If its file was closed, call "
            "`load()` on the image first."
        ) from error


def read_image_header(path: Path, description: str = "image") -> tuple[Size, Image.Transpose | None]:
    """Return the size and the transpose that `load_image_with_orientation` would, without decoding the pixels."""
    with open_image(path, description) as image:
        # Pillow makes a TIFF upright as it decodes it, and decodes an entire PNG to search for trailing EXIF data.
        if image.format == "TIFF" or (image.format == "PNG" and "exif" not in image.info):
            return image.size, None
        return image.size, get_exif_transpose(image)


def get_exif_transpose(image: Image.Image) -> Image.Transpose | None:
    """Return the transpose that makes `image` upright, or None if it is upright."""
    return _TRANSPOSE_BY_ORIENTATION.get(image.getexif().get(_EXIF_ORIENTATION_TAG, 1))


def apply_transpose(image: Image.Image, transpose: Image.Transpose | None) -> Image.Image:
    return image if transpose is None else image.transpose(transpose)


def has_same_aspect_ratio(first_size: Size, second_size: Size) -> bool:
    """Return whether the aspect ratios differ by at most 2%."""
    return math.isclose(first_size[0] * second_size[1], first_size[1] * second_size[0], rel_tol=0.02)


def get_image_extensions() -> set[str]:
    """Return the lower-case extensions of the image formats that the installed Pillow decodes."""
    formats = Image.registered_extensions()
    readable_formats = (Image.OPEN.keys() | {"MPO"}) - _NON_IMAGE_FORMATS
    return {extension for extension, name in formats.items() if name in readable_formats}


def list_files(directory: Path) -> list[str]:
    """Return the sorted relative paths of the files in `directory` and its subdirectories, except hidden ones."""
    files = []
    for parent, subdirectories, names in os.walk(directory, followlinks=True):
        subdirectories[:] = [name for name in subdirectories if not name.startswith((".", "__MACOSX"))]
        relative_parent = Path(parent).relative_to(directory)
        files += [(relative_parent / name).as_posix() for name in names if not name.startswith(".")]
    return sorted(files)


def list_images(directory: Path, extensions: Iterable[str] | None = None) -> list[str]:
    """Return the images among `list_files(directory)`, and warn of those that Pillow cannot decode.

    Args:
        directory: The directory to search.
        extensions: Lower-case extensions with their dot. Defaults to all that Pillow decodes.

    Raises:
        DataError: If `directory` does not exist or contains no image.
    """
    if not directory.is_dir():
        raise DataError(f"{directory}: there is no such directory.")
    files = list_files(directory)
    suffixes = tuple(extensions or get_image_extensions())
    image_files = [file for file in files if file.lower().endswith(suffixes)]
    optional_files = [file for file in files if file.lower().endswith(_OPTIONAL_EXTENSIONS)]
    if skipped_files := [ascii(file) for file in optional_files if not file.lower().endswith(suffixes)]:
        message = (
            f"Pillow {get_pillow_version()} cannot decode {format_truncated_list(skipped_files)} in {directory}. "
            "Convert them to JPEG or PNG."
        )
        if not image_files:
            raise DataError(message)
        logger.warning(f"Skipping {len(skipped_files):,} images: {message}")
    if not image_files:
        raise DataError(f"{directory} contains no images.")
    return image_files


def find_invalid_images(load: Callable[[Item], object], items: Sequence[Item]) -> dict[Item, str]:
    """Call `load` on every item, in threads, and return the message of each `InvalidImageError` by item."""

    def get_error_message(item: Item) -> str | None:
        try:
            load(item)
        except InvalidImageError as error:
            return str(error)
        return None

    error_messages = {}
    with (
        ThreadPoolExecutor(DECODER_THREAD_COUNT) as pool,
        create_progress_bar("validating images", len(items), "image") as progress,
    ):
        for start in range(0, len(items), _VALIDATION_BATCH_SIZE):
            batch = items[start : start + _VALIDATION_BATCH_SIZE]
            messages = pool.map(get_error_message, batch)
            error_messages.update({item: message for item, message in zip(batch, messages) if message})
            progress.update(len(batch))
    return error_messages


def check_images(load: Callable[[Item], object], items: Sequence[Item], known_errors: Iterable[str] = ()) -> None:
    """Raise one `DataError` that lists `known_errors` and the messages of `find_invalid_images`, if there are any."""
    if error_messages := [*known_errors, *find_invalid_images(load, items).values()]:
        raise DataError(format_image_errors(error_messages))


def format_image_errors(error_messages: Sequence[str]) -> str:
    """Return the number of invalid images, followed by the first messages on one line each."""
    error_count = len(error_messages)
    lines = [f"{format_count(error_count, 'image')} cannot be used:"]
    lines += error_messages[:_MAX_LISTED_ERRORS]
    if error_count > _MAX_LISTED_ERRORS:
        lines.append(f"and {error_count - _MAX_LISTED_ERRORS:,} more")
    return "\n  ".join(lines)


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # `convert` would clip these to 0 and 255
        image = convert_to_8_bit(image)
    if image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
