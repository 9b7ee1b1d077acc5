"""The box arithmetic of the paper's code, which MODEL.LEGACY_BOX_ARITHMETIC selects.

There x2 and y2 are the last pixel inside a box. Boxes keep that convention throughout; parts add
1 to both only to borrow Detectron2's arithmetic, and take it off again.
"""

from . import anchors, rpn  # noqa: F401
