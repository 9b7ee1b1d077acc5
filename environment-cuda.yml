# environment.yml with torch's CUDA builds. No solve of it has succeeded yet: see docs/install.md.
# Either build of Detectron2 will do, since our models use none of its compiled code.
# torch and torchvision are pinned because without that a solve that cannot succeed takes minutes.
name: sgg-d2-cuda
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python 3.12.*
  - detectron2 0.6.*
  - pytorch 2.10.* cuda*
  - torchvision 0.25.* cuda*
  - py-opencv * headless*
  - pycocotools
  - tensorboard
  - safetensors
  - huggingface_hub
  - transformers
  - timm
  - onnx
  - onnxruntime * *cpu
  - av
  - networkx
  - flask
  - waitress
  - h5py
  - numpy
  - pillow
  - msgspec
  - orjson
  - pyyaml
  - tabulate
  - tqdm
  - matplotlib-base
  - pip
  # Tests only.
  - pytest
  - pytest-xdist
  - hypothesis
  - selenium
  - ruff
  - mypy
