"""Decoding images. Boxes in files refer to the pixels as stored, without EXIF rotation."""

from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from os import PathLike
from pathlib import Path

import numpy as np
from PIL import Image, TiffImagePlugin

from .arrays import check_pixel_count
from .errors import InputError
from .orientation import AS_STORED, stored_pixels

# Pillow reads some other formats, such as EPS, by running a program on the file.
_FORMATS = ["JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM"]
# With some that cannot be decoded, so that they are reported and not passed over.
IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"),
    *(".heic", ".heif", ".avif", ".jxl"),
}
_ORIENTATION_TAG = 0x0112


def read_file(path: str | PathLike[str]) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def _orientation(image: Image.Image) -> int:
    try:
        orientation = image.getexif().get(_ORIENTATION_TAG)
    except Exception:  # damaged EXIF data fails in many ways, and harms no pixel
        return AS_STORED
    return orientation if orientation in range(1, 9) else AS_STORED  # type: ignore[return-value]


def _rgb_pixels(image: Image.Image) -> np.ndarray:
    """(H, W, 3) uint8."""
    check_pixel_count(*image.size)
    if image.mode.startswith(("I", "F")):  # convert() would clip it to white, or to black
        values = np.asarray(image)
        if image.mode == "F" or values.min() < 0 or values.max() > 65535:
            raise InputError("its pixels have 32 bits, and no set range; save it with 8 or 16")
        return np.repeat((values >> 8).astype(np.uint8)[:, :, None], 3, axis=2)
    # Through RGBA, because Pillow warns when a palette's transparency is lost at once.
    return np.array((image.convert("RGBA") if image.mode == "P" else image).convert("RGB"))


def photo_pixels(image: Image.Image) -> tuple[np.ndarray, int]:
    """(H, W, 3) uint8 RGB as stored, and the EXIF orientation."""
    if image.format != "TIFF":
        return _rgb_pixels(image), _orientation(image)
    orientation = _orientation(image)  # Pillow turns a TIFF as it loads it, and forgets the tag
    return stored_pixels(_rgb_pixels(image), orientation), orientation


@contextmanager
def decoding(place: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Pillow fails on a damaged file in any way
        unknown = isinstance(error, Image.UnidentifiedImageError)
        cause = f"not one of {', '.join(_FORMATS)}" if unknown else error
        raise InputError(f"{place}: cannot decode the image: {cause}") from None


def decode_image(data: bytes, place: str) -> np.ndarray:
    """An image file's bytes as (H, W, 3) uint8 RGB, as stored. `place` names it in an error."""
    return decode_photo(data, place)[0]


def decode_photo(data: bytes, place: str) -> tuple[np.ndarray, int]:
    """The same, and the image's EXIF orientation."""
    with decoding(place), Image.open(BytesIO(data), formats=_FORMATS) as image:
        return photo_pixels(image)


def read_header(source: str | bytes) -> tuple[tuple[int, int], int] | None:
    """The size and EXIF orientation of a file or its bytes; None if there is no such image."""
    try:
        file = BytesIO(source) if isinstance(source, bytes) else source
        with Image.open(file, formats=_FORMATS) as image:
            if isinstance(image, TiffImagePlugin.TiffImageFile):
                tags = TiffImagePlugin.IMAGEWIDTH, TiffImagePlugin.IMAGELENGTH
                return (image.tag_v2[tags[0]], image.tag_v2[tags[1]]), _orientation(image)
            # Asking a PNG for EXIF data that is not in its header would decode it.
            return image.size, _orientation(image) if "exif" in image.info else AS_STORED
    except Exception:  # as in `decoding`
        return None


def image_size(source: str | bytes) -> tuple[int, int] | None:
    """Width and height from the header of a file or its bytes; None if there is no such image."""
    return header[0] if (header := read_header(source)) else None


def check_size(place: str, found: tuple[int, int] | None, stated: tuple[int, int]) -> None:
    """Refuse an image whose width and height are not those that its boxes refer to."""
    if found is not None and found != stated:
        raise InputError(
            f"{place}: the image is {found[0]} x {found[1]}, but its labels say "
            f"{stated[0]} x {stated[1]} (EXIF rotation is not applied)"
        )
