"""Writing bundles and ONNX files, and importing other codebases' checkpoints."""
