_BASE_: motifs_R50_FPN.yaml
MODEL:
  ROI_RELATION_HEAD:
    USE_BIAS: False
OUTPUT_DIR: output/vg150/motifs_nobias_R50_FPN
