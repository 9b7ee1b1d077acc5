_BASE_: Base-DINOv2.yaml
MODEL:
  ROI_RELATION_HEAD:
    NAME: MSDN
    USE_BIAS: True
    MSDN:
      DIM: 128
OUTPUT_DIR: output/vcoco/msdn_DINOv2
