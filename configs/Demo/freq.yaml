# The frequency baseline on the demo's detector.
_BASE_: reldn.yaml
MODEL:
  ROI_RELATION_HEAD:
    NAME: Freq
OUTPUT_DIR: output/demo/freq
