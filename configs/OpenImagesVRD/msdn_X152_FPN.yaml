_BASE_: Base-X152-FPN.yaml
MODEL:
  ROI_RELATION_HEAD:
    NAME: MSDN
    USE_BIAS: True
OUTPUT_DIR: output/openimages/msdn_X152_FPN
