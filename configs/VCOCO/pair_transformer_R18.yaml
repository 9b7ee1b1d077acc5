_BASE_: ../Base-PairTransformer-R18.yaml
DATASETS:
  TRAIN: ("vcoco_train",)
  TEST: ("vcoco_test",)
SOLVER:
  MAX_ITER: 850
TEST:
  RELATION_MODES: ("predcls", "forced")
  # Every pair, so that `sgg-d2 tradeoff` and `sgg-d2 analyze` are exact.
  TRIPLETS_PER_IMAGE: 0
OUTPUT_DIR: output/vcoco/pair_transformer_R18
