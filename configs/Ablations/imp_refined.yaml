# The head's own object labels replace the detector's. Its _BASE_ is the run without.
_BASE_: ../VG150/imp_R50_FPN.yaml
MODEL:
  ROI_RELATION_HEAD:
    REFINE_LABELS: True
OUTPUT_DIR: output/ablations/imp_refined
