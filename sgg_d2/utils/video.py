"""Read the frames of a video file, and write one. PyAV does the decoding and encoding."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from .errors import InputError
from .files import file_digest
from .outputs import atomic_write

VIDEO_SUFFIXES = {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi"}
# FFmpeg tells a format by its content, and a playlist would make it open other files or URLs.
_OPEN_OPTIONS = {"format_whitelist": "mov,matroska,avi"}
_KEPT_FRAMES = 32  # threads ask for frames a little out of order
_MAX_SKIPPED = 300  # a frame that lies further ahead is found by seeking
_REORDERED = 16  # the most frames that H.264 may store out of order
_MILLISECOND = Fraction(1, 1000)


def _import_av() -> Any:
    try:
        import av
    except ImportError:
        raise InputError('to read videos, run: pip install "sgg_d2[video]"') from None
    return av


class Video:
    """A video's frames, numbered from 0 in the order that a player shows them.

    Opening it only lists the frames. They are decoded on demand, and fastest in order.

    Args:
        path: The file.
        every: The step between the frames that will be asked for.

    Attributes:
        times: Each frame's time in seconds, counted from the first frame.
        chosen: The numbers of the frames that will be asked for.
    """

    def __init__(self, path: Path, every: int = 1) -> None:
        self.path = path
        with self._opened() as stream:
            packets = (x for x in stream.container.demux(stream) if x.size and not x.is_discard)
            self._stamps = sorted(x.dts if x.pts is None else x.pts for x in packets)
            time_base = stream.time_base
        if not self._stamps:
            raise InputError(f"{path}: the video has no frames")
        self.times = [round(float((x - self._stamps[0]) * time_base), 6) for x in self._stamps]
        self.chosen = range(0, len(self._stamps), every)
        self._digest = b""
        self._lock = threading.Lock()
        self._decoder: Iterator[tuple[int, Any]] | None = None
        self._next_number = 0
        self._decoded: dict[int, Any] = {}

    def place(self, number: int) -> str:
        """Return the name by which messages refer to a frame."""
        return f"{self.path}: frame {number}"

    def digest(self) -> bytes:
        """Return a digest of the file."""
        with self._lock:
            self._digest = self._digest or file_digest(self.path).encode()
        return self._digest

    def pixels(self, number: int) -> np.ndarray:
        """Return a `chosen` frame as a player shows it: upright (H, W, 3) uint8 RGB.

        This is safe to call from threads.
        """
        with self._lock:
            if number not in self._decoded:
                self._decode_through(number)
            frame = self._decoded.pop(number, None)
            if frame is None:
                raise InputError(f"{self.place(number)}: it is damaged, and cannot be decoded")
            pixels = frame.to_ndarray(format="rgb24")
        # A phone stores its videos as the sensor saw them, with the angle to turn them by.
        return np.ascontiguousarray(np.rot90(pixels, round(frame.rotation / 90)))

    def _decode_through(self, number: int) -> None:
        """Decode up to the frame `number`, and keep the latest of the chosen frames."""
        if self._decoder is None or not 0 <= number - self._next_number <= _MAX_SKIPPED:
            self._decoder = self._frames_from(number)
        for decoded_number, frame in self._decoder:
            self._next_number = decoded_number + 1
            if decoded_number in self.chosen:
                self._decoded[decoded_number] = frame
            if len(self._decoded) > _KEPT_FRAMES:
                del self._decoded[next(iter(self._decoded))]
            if decoded_number >= number:
                return
        self._decoder = None

    def _frames_from(self, number: int) -> Iterator[tuple[int, Any]]:
        """Yield frames with their numbers, from the key frame at or before the frame `number`."""
        av = _import_av()
        numbers = {stamp: index for index, stamp in enumerate(self._stamps)}
        with self._opened() as stream:
            # An AVI file's stamps follow the order of decoding, so its frames must be counted.
            is_counted = stream.container.format.name == "avi"
            if number and not is_counted:
                stream.container.seek(self._stamps[max(number - _REORDERED, 0)], stream=stream)
            count = 0
            for packet in stream.container.demux(stream):
                try:
                    frames = packet.decode()
                except av.InvalidDataError:  # `pixels` reports the frames that are missing
                    count += 1
                    continue
                for frame in frames:
                    if is_counted:
                        yield count, frame
                    elif frame.pts in numbers:
                        yield numbers[frame.pts], frame
                    count += 1

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        """Yield the file's first video stream, and turn FFmpeg's errors into InputErrors."""
        av = _import_av()
        try:
            with open(self.path, "rb") as file, av.open(file, options=_OPEN_OPTIONS) as container:
                if not container.streams.video:
                    raise InputError(f"{self.path}: the file has no video stream")
                yield container.streams.video[0]
        except av.FFmpegError as error:
            raise InputError(
                f"{self.path}: cannot read it as an MP4, MOV, MKV, WebM or AVI video "
                f"({error.strerror})"
            ) from None


def write_video(path: Path, frames: Iterable[tuple[float, np.ndarray]]) -> None:
    """Write an H.264 video in an MP4 file, atomically.

    Args:
        frames: Each frame's time in seconds, and its (H, W, 3) uint8 RGB pixels.
    """
    av = _import_av()
    with atomic_write(path) as file, av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("h264", options={"preset": "veryfast"})
        stream.codec_context.time_base = _MILLISECOND
        last_stamp = -1
        for time, pixels in frames:
            # H.264 needs even sides.
            height, width = pixels.shape[:2]
            pixels = np.pad(pixels, ((0, height % 2), (0, width % 2), (0, 0)), "edge")
            if last_stamp < 0:
                stream.height, stream.width = pixels.shape[:2]
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts = last_stamp = max(round(time / _MILLISECOND), last_stamp + 1)
            frame.time_base = _MILLISECOND
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
