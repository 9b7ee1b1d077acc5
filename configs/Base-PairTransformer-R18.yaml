# PairTransformer with each box's mean res5 of a frozen ImageNet ResNet-18.
_BASE_: Base-PairTransformer.yaml
MODEL:
  # The input that timm's weights expect.
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  RELATION_BACKBONE:
    NAME: build_cached_resnet_backbone
    WEIGHTS: timm/resnet18.a1_in1k
    FREEZE_AT: 5
    RESNETS:
      DEPTH: 18
      RES2_OUT_CHANNELS: 64
      STRIDE_IN_1X1: False
      OUT_FEATURES: [res5]
  ROI_RELATION_HEAD:
    IN_FEATURES: [res5]
    POOLER_RESOLUTION: 1
    POOLER_SAMPLING_RATIO: 4
    PAIR_TRANSFORMER:
      APPEARANCE: True
      DIM: 128
SOLVER:
  BASE_LR: 0.003
  WEIGHT_DECAY: 0.1
  WEIGHT_DECAY_BIAS: 0.1
INPUT:
  FORMAT: RGB
  MIN_SIZE_TRAIN: (240,)
  MAX_SIZE_TRAIN: 320
  MIN_SIZE_TEST: 240
  MAX_SIZE_TEST: 320
DATALOADER:
  # An image is then mostly padded alike, and so found in the cache.
  ASPECT_RATIO_GROUPING: True
