# Not yet trained: its schedule is a first guess. It reads the frozen detector's own maps.
_BASE_: Base-X152-FPN.yaml
MODEL:
  RELATION_BACKBONE:
    NAME: ""
  ROI_RELATION_HEAD:
    NAME: PairTransformer
    OVERLAP_FILTER: False
    POOLER_RESOLUTION: 2
    PAIR_TRANSFORMER:
      TEXT_ENCODER: sentence-transformers/all-MiniLM-L6-v2
SOLVER:
  OPTIMIZER: AdamW
  IMS_PER_BATCH: 16
  BASE_LR: 0.002
  BIAS_LR_FACTOR: 1.0
  WEIGHT_DECAY: 0.05
  LR_SCHEDULER_NAME: WarmupCosineLR
  MAX_ITER: 30000
OUTPUT_DIR: output/openimages/pair_transformer_X152_FPN
