# On RelDN's backbone, widths and schedule. It knows the classes through the bias alone.
_BASE_: reldn_R18_FPN.yaml
MODEL:
  ROI_RELATION_HEAD:
    NAME: MSDN
    USE_BIAS: True
    MSDN:
      DIM: 64
OUTPUT_DIR: output/vcoco/msdn_R18_FPN
