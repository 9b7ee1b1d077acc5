# The frequency baseline on given boxes. It builds no backbone and opens no image.
VERSION: 2
MODEL:
  META_ARCHITECTURE: SceneGraphRCNN
  RELATION_ON: True
  LEGACY_BOX_ARITHMETIC: True
  ROI_HEADS:
    NAME: GivenBoxesROIHeads
  ROI_RELATION_HEAD:
    NAME: Freq
TEST:
  RELATION_MODES: ("predcls",)
