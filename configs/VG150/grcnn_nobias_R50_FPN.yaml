_BASE_: grcnn_R50_FPN.yaml
MODEL:
  ROI_RELATION_HEAD:
    USE_BIAS: False
OUTPUT_DIR: output/vg150/grcnn_nobias_R50_FPN
