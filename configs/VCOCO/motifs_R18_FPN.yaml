# On RelDN's backbone, widths and schedule.
_BASE_: reldn_R18_FPN.yaml
MODEL:
  ROI_RELATION_HEAD:
    NAME: Motifs
    USE_BIAS: True
    MOTIFS:
      DIM: 64
      EMBED_DIM: 32
      POSITION_DIM: 32
OUTPUT_DIR: output/vcoco/motifs_R18_FPN
