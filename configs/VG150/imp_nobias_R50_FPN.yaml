_BASE_: imp_R50_FPN.yaml
MODEL:
  ROI_RELATION_HEAD:
    USE_BIAS: False
OUTPUT_DIR: output/vg150/imp_nobias_R50_FPN
