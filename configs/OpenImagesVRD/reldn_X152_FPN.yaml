# It trains and tests on the detections that come with the dataset, and has no detector.
_BASE_: Base-X152-FPN.yaml
MODEL:
  ROI_HEADS:
    NAME: GivenBoxesROIHeads
  DETECTION_FILTER:
    MIN_DETECTIONS: 0
  ROI_RELATION_HEAD:
    NAME: RelDN
    TRAIN_BOXES: file
OUTPUT_DIR: output/openimages/reldn_X152_FPN
