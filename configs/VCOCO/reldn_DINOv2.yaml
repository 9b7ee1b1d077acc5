_BASE_: Base-DINOv2.yaml
MODEL:
  ROI_RELATION_HEAD:
    NAME: RelDN
SOLVER:
  # The semantic table counts as a bias. It starts from probabilities, and must grow into logits.
  BIAS_LR_FACTOR: 100.0
OUTPUT_DIR: output/vcoco/reldn_DINOv2
