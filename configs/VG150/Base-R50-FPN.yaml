# A relation head with its own backbone, on the frozen detector.
_BASE_: detector_R50_FPN.yaml
MODEL:
  WEIGHTS: output/vg150/detector_R50_FPN/model_final.pth
  RELATION_ON: True
  RELATION_BACKBONE:
    NAME: build_resnet_bilinear_fpn_backbone
  ROI_RELATION_HEAD:
    NUM_PREDICATES: 50
    OVERLAP_FILTER: True
SOLVER:
  BASE_LR: 0.015
  STEPS: (20000, 30000)
  MAX_ITER: 40000
TEST:
  RELATION_MODES: ("sgdet", "sgcls", "predcls")
