# The frequency baseline on the same boxes as that RelDN.
_BASE_: reldn_detr_R18_FPN.yaml
MODEL:
  ROI_RELATION_HEAD:
    NAME: Freq
OUTPUT_DIR: output/vcoco/freq_detr
