_BASE_: msdn_R50_FPN.yaml
MODEL:
  ROI_RELATION_HEAD:
    USE_BIAS: False
OUTPUT_DIR: output/vg150/msdn_nobias_R50_FPN
