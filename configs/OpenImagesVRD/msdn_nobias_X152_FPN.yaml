# It trains and tests on the detections that come with the dataset, and has no detector.
_BASE_: msdn_X152_FPN.yaml
MODEL:
  ROI_HEADS:
    NAME: GivenBoxesROIHeads
  ROI_RELATION_HEAD:
    USE_BIAS: False
    TRAIN_BOXES: file
    APPEND_TRUE_BOXES: True
OUTPUT_DIR: output/openimages/msdn_nobias_X152_FPN
