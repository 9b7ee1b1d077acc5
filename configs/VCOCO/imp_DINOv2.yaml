_BASE_: Base-DINOv2.yaml
MODEL:
  ROI_RELATION_HEAD:
    NAME: IMP
    USE_BIAS: True
    IMP:
      DIM: 128
OUTPUT_DIR: output/vcoco/imp_DINOv2
