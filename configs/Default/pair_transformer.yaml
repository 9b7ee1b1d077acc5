# The settings of the shipped model default-v1, which reads no pixels.
_BASE_: ../Base-PairTransformer.yaml
MODEL:
  ROI_RELATION_HEAD:
    PAIR_TRANSFORMER:
      UNRELATED: subjects
DATASETS:
  TRAIN: ("vrd_train", "vcoco_train")
PREDICT:
  # The thresholds were chosen at this size. A larger one adds small, doubtful boxes.
  DETECTOR_SIZE: 480
  BOX_THRESHOLD: 0.6
  THRESHOLD: 0.22
  TOP_K: 5
  # Without pixels, a relation across a gap is mostly a guess.
  OVERLAP_FILTER: True
  VARIED: True
OUTPUT_DIR: output/default/pair_transformer
