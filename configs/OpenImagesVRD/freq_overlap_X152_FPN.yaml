_BASE_: Base-X152-FPN.yaml
MODEL:
  ROI_RELATION_HEAD:
    NAME: Freq
OUTPUT_DIR: output/openimages/freq_overlap_X152_FPN
