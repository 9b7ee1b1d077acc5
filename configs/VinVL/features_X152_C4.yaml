# VinVL's recipe for region features: a box is the proposal that its vector was pooled from.
_BASE_: detector_X152_C4.yaml
MODEL:
  DETECTION_FILTER:
    IGNORE_REGRESSION: True
OUTPUT_DIR: output/vinvl/features_X152_C4
