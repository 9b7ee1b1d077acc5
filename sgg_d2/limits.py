"""The largest input that is taken. docs/limits.md states these."""

from .errors import InputError

MAX_PIXELS = 178_956_970  # Pillow's own
MAX_BOXES = 100_000  # in one image of a file
MAX_RELATED_BOXES = 2_000  # that the relation head pairs up
MAX_ROW_BYTES = 256 << 20


def check_pixel_count(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise InputError(f"{width} x {height} is over the limit of {MAX_PIXELS:,} pixels")


def check_box_count(count: int, limit: int = MAX_BOXES, purpose: str = "") -> None:
    if count > limit:
        raise InputError(f"{count:,} boxes in one image are over the limit of {limit:,}{purpose}")
