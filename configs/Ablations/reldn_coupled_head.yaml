# The relation head reads the frozen detector's maps.
_BASE_: reldn_decoupled.yaml
MODEL:
  RELATION_BACKBONE:
    NAME: ""
OUTPUT_DIR: output/ablations/reldn_coupled_head
