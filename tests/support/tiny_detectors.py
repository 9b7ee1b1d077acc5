"""Narrow, untrained Hugging Face detectors of each kind, built from their configs."""

import torch
import transformers as hf

LABELS = {"id2label": dict(enumerate(["square", "circle", "triangle"]))}
LETTERS = "abcdefghijklmnopqrstuvwxyz"
_ANY_SIZE = {"size": {"shortest_edge": 64, "longest_edge": 96}}
_SQUARE = {"size": {"height": 128, "width": 128}}
_TRANSFORMER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_DECODER = {"d_model": 32, "decoder_layers": 2, "decoder_ffn_dim": 16, "num_queries": 60}
_ENCODER = {"encoder_layers": 1, "encoder_ffn_dim": 16}


def _resnet(*stages):
    sizes = {"embedding_size": 8, "hidden_sizes": [8] * 4, "depths": [1] * 4}
    return hf.ResNetConfig(out_features=[f"stage{n}" for n in stages], **sizes)


def _pyramid():
    widths = {"encoder_in_channels": [8] * 3, "decoder_in_channels": [32] * 3}
    return {"backbone_config": _resnet(2, 3, 4), "encoder_hidden_dim": 32, **widths, **_ENCODER}


def _windowed(kind, **backbone):
    sizes = {
        "model_type": kind,
        "image_size": 128,
        "patch_size": 8,
        "out_indices": [1],
        **_TRANSFORMER,
    }
    return {"backbone_config": sizes | backbone, "group_detr": 1, **_DECODER, **LABELS}


# For each kind: its config, and its image processor with the settings of that.
KINDS = {
    "detr": lambda: (
        hf.DetrConfig(backbone_config=_resnet(4), **_DECODER, **_ENCODER, **LABELS),
        hf.DetrImageProcessor(**_ANY_SIZE),
    ),
    "conditional_detr": lambda: (
        hf.ConditionalDetrConfig(backbone_config=_resnet(4), **_DECODER, **_ENCODER, **LABELS),
        hf.ConditionalDetrImageProcessor(**_ANY_SIZE),
    ),
    "deformable_detr": lambda: (
        hf.DeformableDetrConfig(backbone_config=_resnet(2, 3, 4), **_DECODER, **_ENCODER, **LABELS),
        hf.DeformableDetrImageProcessor(size={"shortest_edge": 128, "longest_edge": 192}),
    ),
    "yolos": lambda: (
        hf.YolosConfig(image_size=[64, 96], intermediate_size=16, **_TRANSFORMER, **LABELS),
        hf.YolosImageProcessor(**_ANY_SIZE),
    ),
    "rt_detr": lambda: (
        hf.RTDetrConfig(**_pyramid(), **_DECODER, **LABELS),
        hf.RTDetrImageProcessor(**_SQUARE),
    ),
    "d_fine": lambda: (
        hf.DFineConfig(**_pyramid(), **_DECODER, **LABELS),
        hf.RTDetrImageProcessor(**_SQUARE),
    ),
    "lw_detr": lambda: (
        hf.LwDetrConfig(
            projector_scale_factors=[1.0],
            **_windowed("lw_detr_vit", pretrain_image_size=128, num_windows=4),
        ),
        hf.DeformableDetrImageProcessor(**_SQUARE),
    ),
    "rf_detr": lambda: (
        hf.RfDetrConfig(**_windowed("rf_detr_dinov2", num_windows=2)),
        hf.RfDetrImageProcessor(**_SQUARE),
    ),
}


def save_detector(kind, folder, dtype=torch.float32, **processor_settings):
    torch.manual_seed(0)
    config, processor = KINDS[kind]()
    hf.AutoModelForObjectDetection.from_config(config).to(dtype).save_pretrained(folder)
    processor.from_dict(processor.to_dict() | processor_settings).save_pretrained(folder)
    return folder


def save_zero_shot_detector(kind, folder):
    """Save an "owlvit", an "owlv2" or a "grounding-dino", whose tokens are single letters."""
    torch.manual_seed(0)
    config, processor, tokenizer = _grounding_dino() if kind == "grounding-dino" else _owl(kind)
    model = hf.AutoModelForZeroShotObjectDetection.from_config(config)
    for part in (model, processor, tokenizer):
        part.save_pretrained(folder)
    return folder


def _owl(kind):
    tokens = ["!", *LETTERS, *(f"{x}</w>" for x in LETTERS), "<|startoftext|>", "<|endoftext|>"]
    tokenizer = hf.CLIPTokenizer({x: i for i, x in enumerate(tokens)}, [], pad_token="!")
    tower = {"intermediate_size": 16, **_TRANSFORMER}
    config = hf.AutoConfig.for_model(
        kind,
        text_config={"max_position_embeddings": 24, **tower},
        vision_config={"image_size": 64, "patch_size": 16, **tower},
        projection_dim=16,
    )
    processor = hf.Owlv2ImageProcessor if kind == "owlv2" else hf.OwlViTImageProcessor
    return config, processor(size={"height": 64, "width": 64}), tokenizer


def _grounding_dino():
    tokens = [f"[unused{index}]" for index in range(1100)]
    # The model knows BERT's ids of these marks.
    tokens[0], tokens[100], tokens[101], tokens[102] = "[PAD]", "[UNK]", "[CLS]", "[SEP]"
    tokens[103], tokens[1012] = "[MASK]", "."
    tokens += [*LETTERS, *(f"##{x}" for x in LETTERS)]
    config = hf.GroundingDinoConfig(
        backbone_config=hf.SwinConfig(
            embed_dim=8, depths=[1] * 4, num_heads=[1] * 4, out_indices=[2, 3, 4], window_size=2
        ),
        text_config={"vocab_size": len(tokens), "intermediate_size": 16, **_TRANSFORMER},
        **_DECODER,
        encoder_layers=1,
        encoder_ffn_dim=32,
    )
    processor = hf.GroundingDinoImageProcessor(size={"shortest_edge": 128, "longest_edge": 192})
    return config, processor, hf.BertTokenizer({x: i for i, x in enumerate(tokens)})
