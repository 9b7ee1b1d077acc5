# VinVL's detector and attribute head. Set DATASETS to train it. The schedule is the one in VinVL's
# own file, whose batch of 1 is hardly what was run.
_BASE_: ../Base-Paper.yaml
MODEL:
  WEIGHTS: catalog://ImageNetPretrained/FAIR/X-152-32x8d-IN5k
  ATTRIBUTE_ON: True
  RESNETS:
    DEPTH: 152
    NUM_GROUPS: 32
    WIDTH_PER_GROUP: 8
    STRIDE_IN_1X1: False
  RPN:
    POST_NMS_TOPK_TEST: 300
  ROI_HEADS:
    NUM_CLASSES: 1594
    BATCH_SIZE_PER_IMAGE: 384
    SCORE_THRESH_TEST: 0.2
  DETECTION_FILTER:
    NAME: per_box
    MIN_DETECTIONS: 10
  ROI_ATTRIBUTE_HEAD:
    NUM_ATTRIBUTES: 524
    SCORE_THRESH_TEST: 0.05
SOLVER:
  IMS_PER_BATCH: 16
  BASE_LR: 0.01
  STEPS: (49000, 65000)
  MAX_ITER: 90000
OUTPUT_DIR: output/vinvl/detector_X152_C4
