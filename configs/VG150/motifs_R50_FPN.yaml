# With the layer counts of the published checkpoints, and a pixel mean that only this model has.
# The paper's run starts from GloVe 6B 100d: name it in MODEL.ROI_RELATION_HEAD.MOTIFS.WORD_VECTORS.
_BASE_: Base-R50-FPN.yaml
MODEL:
  PIXEL_MEAN: [102.9801, 115.9465, 122.7717]
  RELATION_BACKBONE:
    NAME: ""
  DETECTION_FILTER:
    MIN_DETECTIONS: 0
  ROI_RELATION_HEAD:
    NAME: Motifs
    USE_BIAS: True
    OVERLAP_FILTER: False
TEST:
  DETECTIONS_PER_IMAGE: 64
OUTPUT_DIR: output/vg150/motifs_R50_FPN
