# The overlap filter stays off: on this set it would cap recall at 62.
_BASE_: ../Base-RelDN-R18-FPN.yaml
DATASETS:
  TRAIN: ("vcoco_train",)
  TEST: ("vcoco_test",)
OUTPUT_DIR: output/vcoco/reldn_R18_FPN
