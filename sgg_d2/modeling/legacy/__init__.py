"""The box arithmetic of the paper's code, which MODEL.LEGACY_BOX_ARITHMETIC selects.

In that code, x2 and y2 are the last pixel inside a box. Boxes keep this convention throughout the
model. To reuse Detectron2's arithmetic, these modules add 1 to both, and then subtract it again.
"""

from . import anchors, rpn  # noqa: F401
