_BASE_: freq.yaml
MODEL:
  ROI_RELATION_HEAD:
    OVERLAP_FILTER: True
OUTPUT_DIR: output/vrd/freq_overlap
