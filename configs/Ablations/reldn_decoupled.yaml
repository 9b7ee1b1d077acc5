# The relation head trains a backbone of its own, and the detector is frozen.
_BASE_: ../VG150/reldn_R50_FPN.yaml
OUTPUT_DIR: output/ablations/reldn_decoupled
