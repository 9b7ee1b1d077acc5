_BASE_: ../Base-Freq.yaml
DATASETS:
  TRAIN: ("vcoco_train",)
  TEST: ("vcoco_test",)
OUTPUT_DIR: output/vcoco/freq
