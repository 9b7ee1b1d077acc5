# A coupled RelDN on the detections of the demo's frozen detector.
_BASE_: detector.yaml
MODEL:
  WEIGHTS: output/demo/detector/model_final.pth
  RELATION_ON: True
  ROI_RELATION_HEAD:
    NAME: RelDN
    TRAIN_BOXES: detector
    POOLER_RESOLUTION: 4
    POOLER_SAMPLING_RATIO: 1
    FC_DIM: 64
DATASETS:
  TEST: ("output/demo/data/test.jsonl",)
SOLVER:
  BASE_LR: 0.005
  MAX_ITER: 250
TEST:
  RELATION_MODES: ("sgdet", "sgcls", "predcls")
OUTPUT_DIR: output/demo/reldn
