"""Find installed fonts for names in any script."""

import unicodedata
from contextlib import suppress
from functools import cache

from matplotlib import font_manager
from matplotlib.ft2font import FT2Font

_DEFAULT_FAMILY = "DejaVu Sans"  # It comes with Matplotlib.


@cache
def _characters(path: str) -> frozenset[int]:
    try:
        return frozenset(FT2Font(path).get_charmap())
    except (OSError, RuntimeError):  # The font was removed after Matplotlib listed it.
        return frozenset()


@cache
def _installed_fonts() -> list[font_manager.FontEntry]:
    """Return all installed fonts, with the sans-serif ones first."""
    # Matplotlib lists the system's fonts once, and never notices a new one by itself.
    manager = font_manager.fontManager
    for path in set(font_manager.findSystemFonts()) - {x.fname for x in manager.ttflist}:
        with suppress(OSError, RuntimeError, ValueError):  # The font is damaged, or not scalable.
            manager.addfont(path)
    return sorted(manager.ttflist, key=lambda x: ("Sans" not in x.name, x.name, x.fname))


def families_for(text: str) -> tuple[list[str], str]:
    """Return font families that together can draw `text`, and the characters that no font has."""
    missing = {ord(x) for x in text if unicodedata.category(x)[0] not in "CZ"}
    families = [_DEFAULT_FAMILY]
    missing -= _characters(str(font_manager.findfont(_DEFAULT_FAMILY)))
    for font in _installed_fonts() if missing else ():
        if not missing:
            break
        if "Last Resort" in font.name:  # This font has only a placeholder for every character.
            continue
        if covered := missing & _characters(font.fname):
            families.append(font.name)
            missing -= covered
    return families, "".join(map(chr, sorted(missing)))
