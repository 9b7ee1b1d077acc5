_BASE_: ../Base-PairTransformer.yaml
DATASETS:
  TRAIN: ("vrd_train",)
  TEST: ("vrd_test",)
SOLVER:
  MAX_ITER: 3000
TEST:
  RELATION_MODES: ("predcls", "forced")
  # Every pair, so that `sgg-d2 tradeoff` and `sgg-d2 analyze` are exact.
  TRIPLETS_PER_IMAGE: 0
OUTPUT_DIR: output/vrd/pair_transformer
