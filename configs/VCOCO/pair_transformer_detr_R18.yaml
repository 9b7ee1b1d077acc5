# Trained on the true boxes, and tested on DETR's too. benchmarks/vcoco_detr.py saves those.
_BASE_: pair_transformer_R18.yaml
MODEL:
  ROI_HEADS:
    SCORE_THRESH_TEST: 0.7
DATASETS:
  DETECTION_FILES_TEST: ("output/vcoco/detr_test.jsonl",)
TEST:
  RELATION_MODES: ("sgdet", "predcls", "forced")
OUTPUT_DIR: output/vcoco/pair_transformer_detr_R18
