_BASE_: ../Base-Freq.yaml
DATASETS:
  TRAIN: ("vrd_train",)
  TEST: ("vrd_test",)
OUTPUT_DIR: output/vrd/freq
