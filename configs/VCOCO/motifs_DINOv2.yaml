_BASE_: Base-DINOv2.yaml
MODEL:
  ROI_RELATION_HEAD:
    NAME: Motifs
    USE_BIAS: True
    MOTIFS:
      DIM: 128
      EMBED_DIM: 32
      POSITION_DIM: 32
OUTPUT_DIR: output/vcoco/motifs_DINOv2
