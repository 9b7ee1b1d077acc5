_BASE_: imp_X152_FPN.yaml
MODEL:
  ROI_RELATION_HEAD:
    USE_BIAS: False
OUTPUT_DIR: output/openimages/imp_nobias_X152_FPN
