_BASE_: Base-X152-FPN.yaml
MODEL:
  ROI_RELATION_HEAD:
    NAME: Freq
    OVERLAP_FILTER: False
OUTPUT_DIR: output/openimages/freq_X152_FPN
