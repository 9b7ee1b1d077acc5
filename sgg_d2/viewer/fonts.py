"""Finding installed fonts for names in any script."""

import unicodedata
from contextlib import suppress
from functools import cache

from matplotlib import font_manager
from matplotlib.ft2font import FT2Font

_FIRST = "DejaVu Sans"  # comes with Matplotlib


@cache
def _characters(path: str) -> frozenset[int]:
    try:
        return frozenset(FT2Font(path).get_charmap())
    except (OSError, RuntimeError):  # removed since Matplotlib listed it
        return frozenset()


@cache
def _installed() -> list[font_manager.FontEntry]:
    """Matplotlib lists the system's fonts once, and never notices a new one by itself."""
    manager = font_manager.fontManager
    for path in set(font_manager.findSystemFonts()) - {x.fname for x in manager.ttflist}:
        with suppress(OSError, RuntimeError, ValueError):  # damaged, or not scalable
            manager.addfont(path)
    return sorted(manager.ttflist, key=lambda x: ("Sans" not in x.name, x.name, x.fname))


def families_for(text: str) -> tuple[list[str], str]:
    """Font families that between them draw `text`, and the characters that none has."""
    missing = {ord(x) for x in text if unicodedata.category(x)[0] not in "CZ"}
    families = [_FIRST]
    missing -= _characters(str(font_manager.findfont(_FIRST)))
    for font in _installed() if missing else ():
        if not missing:
            break
        # That font has a placeholder for every character.
        if "Last Resort" not in font.name and (found := missing & _characters(font.fname)):
            families.append(font.name)
            missing -= found
    return families, "".join(map(chr, sorted(missing)))
