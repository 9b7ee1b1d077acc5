_BASE_: Base-R50-FPN.yaml
MODEL:
  ROI_RELATION_HEAD:
    NAME: Freq
OUTPUT_DIR: output/vg150/freq_overlap_R50_FPN
