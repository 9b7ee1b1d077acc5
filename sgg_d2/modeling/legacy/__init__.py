"""The box arithmetic of the paper's code, which MODEL.LEGACY_BOX_ARITHMETIC selects."""
