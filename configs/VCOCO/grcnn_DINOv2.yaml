_BASE_: Base-DINOv2.yaml
MODEL:
  ROI_RELATION_HEAD:
    NAME: GRCNN
    USE_BIAS: True
    GRCNN:
      DIM: 128
OUTPUT_DIR: output/vcoco/grcnn_DINOv2
