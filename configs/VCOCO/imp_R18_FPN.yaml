# On RelDN's backbone, photos and schedule.
_BASE_: reldn_R18_FPN.yaml
MODEL:
  ROI_RELATION_HEAD:
    NAME: IMP
    USE_BIAS: True
    IMP:
      DIM: 64
    MSDN:
      DIM: 64
    GRCNN:
      DIM: 64
    MOTIFS:
      DIM: 64
      EMBED_DIM: 32
      POSITION_DIM: 32
SOLVER:
  BIAS_LR_FACTOR: 1.0
OUTPUT_DIR: output/vcoco/imp_R18_FPN
