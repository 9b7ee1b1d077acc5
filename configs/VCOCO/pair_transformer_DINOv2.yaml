_BASE_: Base-DINOv2.yaml
MODEL:
  ROI_RELATION_HEAD:
    NAME: PairTransformer
    PAIR_TRANSFORMER:
      DIM: 128
OUTPUT_DIR: output/vcoco/pair_transformer_DINOv2
