_BASE_: Base-DINOv2.yaml
MODEL:
  ROI_RELATION_HEAD:
    NAME: Transformer
    USE_BIAS: True
    TANG:
      DIM: 128
      EMBED_DIM: 32
      UNION_FROM_ALL_LEVELS: False
    TRANSFORMER:
      OBJECT_LAYERS: 2
      EDGE_LAYERS: 1
      HEADS: 4
      KEY_DIM: 128
      VALUE_DIM: 128
      INNER_DIM: 256
OUTPUT_DIR: output/vcoco/transformer_DINOv2
