_BASE_: Base-DINOv2.yaml
MODEL:
  ROI_RELATION_HEAD:
    NAME: VCTree
    USE_BIAS: True
    TANG:
      DIM: 128
      EMBED_DIM: 32
      UNION_FROM_ALL_LEVELS: False
OUTPUT_DIR: output/vcoco/vctree_DINOv2
