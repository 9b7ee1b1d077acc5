"""The colours of objects, all dark enough for white text."""

PALETTE = (
    *("#1971c2", "#c2410c", "#2b7a3b", "#9c36b5", "#c92a2a", "#0b7285"),
    *("#8a6100", "#c2255c", "#5f3dc4", "#55700d", "#495057", "#7a4a2b"),
)


def colour_of(index: int) -> str:
    """Return the colour of the object with this index. The colours repeat."""
    return PALETTE[index % len(PALETTE)]
