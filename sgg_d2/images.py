"""Decoding images. Boxes in files refer to the pixels as stored, without EXIF rotation."""

from contextlib import suppress
from io import BytesIO
from os import PathLike
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from .errors import InputError

# Pillow reads some other formats, such as EPS, by running a program on the file.
_FORMATS = ["JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM"]
_UNREADABLE = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)


def read_file(path: str | PathLike[str]) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def rgb_pixels(image: Image.Image, upright: bool = False) -> np.ndarray:
    """(H, W, 3) uint8. With `upright`, turned as the image's EXIF data says."""
    image.load()
    if upright:
        with suppress(Exception):  # damaged EXIF data fails in many ways, and harms no pixel
            image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # convert() would clip it to white
        grey = (np.asarray(image) >> 8).astype(np.uint8)
        return np.repeat(grey[:, :, None], 3, axis=2)
    # Through RGBA, because Pillow warns when a palette's transparency is lost at once.
    return np.array((image.convert("RGBA") if image.mode == "P" else image).convert("RGB"))


def decode_image(data: bytes, place: str, upright: bool = False) -> np.ndarray:
    """An image file's bytes as (H, W, 3) uint8 RGB. `place` names it in an error."""
    try:
        with Image.open(BytesIO(data), formats=_FORMATS) as image:
            return rgb_pixels(image, upright)
    except _UNREADABLE as error:
        unknown = isinstance(error, Image.UnidentifiedImageError)
        cause = f"not one of {', '.join(_FORMATS)}" if unknown else error
        raise InputError(f"{place}: cannot decode the image: {cause}") from None


def image_size(source: str | bytes) -> tuple[int, int] | None:
    """Width and height from the header of a file or its bytes; None if there is no such image."""
    try:
        file = BytesIO(source) if isinstance(source, bytes) else source
        with Image.open(file, formats=_FORMATS) as image:
            return image.size
    except _UNREADABLE:
        return None


def check_size(place: str, found: tuple[int, int] | None, stated: tuple[int, int]) -> None:
    """Refuse an image whose width and height are not those that its boxes refer to."""
    if found is not None and found != stated:
        raise InputError(
            f"{place}: the image is {found[0]} x {found[1]}, but its labels say "
            f"{stated[0]} x {stated[1]} (EXIF rotation is not applied)"
        )
