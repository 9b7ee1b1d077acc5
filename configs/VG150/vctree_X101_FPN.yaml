# The published recipe drops the rate when validation R@100 stalls. These two steps are ours.
_BASE_: Base-X101-FPN.yaml
MODEL:
  ROI_RELATION_HEAD:
    NAME: VCTree
SOLVER:
  IMS_PER_BATCH: 8
  BASE_LR: 0.08
  STEPS: (20000, 30000)
  MAX_ITER: 40000
OUTPUT_DIR: output/vg150/vctree_X101_FPN
