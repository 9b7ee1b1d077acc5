# One backbone, trained on the detector's losses and the relation head's together.
_BASE_: reldn_coupled_head.yaml
MODEL:
  ROI_RELATION_HEAD:
    FREEZE_DETECTOR: False
OUTPUT_DIR: output/ablations/reldn_coupled_all
