_BASE_: Base-X152-FPN.yaml
MODEL:
  ROI_RELATION_HEAD:
    NAME: IMP
    USE_BIAS: True
OUTPUT_DIR: output/openimages/imp_X152_FPN
