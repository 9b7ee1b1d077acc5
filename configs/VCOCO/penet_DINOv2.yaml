_BASE_: Base-DINOv2.yaml
MODEL:
  ROI_RELATION_HEAD:
    NAME: PENet
    TANG:
      DIM: 128
      EMBED_DIM: 32
      UNION_FROM_ALL_LEVELS: False
    PENET:
      PROTOTYPE_DIM: 128
OUTPUT_DIR: output/vcoco/penet_DINOv2
