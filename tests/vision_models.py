"""Seeded models that take images, pictures for them, and transformers' reading of both."""

import base64
import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import PIL.Image
import torch
import transformers
from reciter import byte_tokenizer
from support import GEMMA4, GEMMA4_SMALL, HIDDEN_SIZE, HYBRID, TINY, draw_weights

# The byte tokenizer's own ids end at 258.
START, IMAGE, END = 259, 260, 261
_QWEN_TOKENS = ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>")
_QWEN_IDS = {"vision_start_token_id": START, "image_token_id": IMAGE, "vision_end_token_id": END, "video_token_id": 299}
# Heads of 12, and MLPs of 40, are padded. Windows are 2 x 2 tokens.
_QWEN_TOWER = {
    "depth": 3, "hidden_size": 24, "num_heads": 2, "intermediate_size": 40, "patch_size": 4,
    "out_hidden_size": HIDDEN_SIZE,
}  # fmt: skip
_QWEN3_TOWER = _QWEN_TOWER | {"num_position_embeddings": 25}
_VIT = {
    "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32,
    "patch_size": 4,
}  # fmt: skip
_GEMMA4_TOWER = {
    "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 16,
    "num_key_value_heads": 2, "patch_size": 4, "position_embedding_size": 128,
}  # fmt: skip
_GEMMA4 = {"boi_token_id": START, "image_token_id": IMAGE, "eoi_token_id": END, "vision_config": _GEMMA4_TOWER}
_GEMMA4 |= {"audio_token_id": 298, "video_token_id": 299}


def _mrope(*sections, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": list(sections), **more}}


# For each family: its model type, its text's settings, and the others.
FAMILIES = {
    "qwen2.5-vl": (
        "qwen2_5_vl", _mrope(2, 3, 3),
        _QWEN_IDS | {"vision_config": _QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]}},
    ),
    "qwen3-vl": (
        "qwen3_vl", _mrope(4, 2, 2) | {"head_dim": 16, "num_hidden_layers": 3},
        _QWEN_IDS | {"vision_config": _QWEN3_TOWER | {"deepstack_visual_indexes": [0, 1]}},
    ),
    "qwen3-vl-moe": (
        "qwen3_vl_moe",
        _mrope(4, 2, 2) | {"head_dim": 16, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
        _QWEN_IDS | {"vision_config": _QWEN3_TOWER | {"deepstack_visual_indexes": [1]}},
    ),
    "qwen3.5": (
        "qwen3_5", HYBRID | _mrope(2, 1, 1, partial_rotary_factor=0.25), _QWEN_IDS | {"vision_config": _QWEN3_TOWER},
    ),
    "gemma3": (
        "gemma3", {"head_dim": 16, "sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]},
        {"boi_token_index": START, "image_token_index": IMAGE, "eoi_token_index": END, "mm_tokens_per_image": 16,
         "vision_config": _VIT | {"vision_use_head": False}},
    ),
    "gemma4": (
        "gemma4", GEMMA4 | {"use_bidirectional_attention": "vision", "pad_token_id": 0},
        _GEMMA4 | {"vision_config": _GEMMA4_TOWER | {"standardize": True}, "vision_soft_tokens_per_image": 70},
    ),
    "gemma4-e": ("gemma4", GEMMA4_SMALL | {"pad_token_id": 0}, _GEMMA4),
    "smolvlm": (
        "idefics3", {"model_type": "llama"},
        {"image_token_id": IMAGE, "scale_factor": 2, "pad_token_id": 0, "vision_config": _VIT},
    ),
    "llava": (  # not built in
        "llava", {"model_type": "llama"},
        {"image_token_index": IMAGE, "vision_config": _VIT | {"model_type": "clip_vision_model"}},
    ),
}  # fmt: skip

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{% if p.type == 'image' %}PLACEHOLDER{% else %}{{ p.text }}{% endif %}{% endfor %}"
    "{% endif %}{{ '\n' }}{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)


@dataclass
class Seeing:
    folder: Path
    model: torch.nn.Module
    processor: transformers.ProcessorMixin
    placeholder: str

    def inputs(self, text, pictures, **options):
        return self.processor(text=[text], images=[pictures], return_tensors="pt", **options)

    @torch.no_grad()
    def logits(self, inputs, output_ids=(), model=None):
        more = torch.tensor([output_ids], dtype=torch.long)
        extended = {"input_ids": torch.cat([inputs["input_ids"], more], 1), "attention_mask": None}
        for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
            extended[name] = torch.cat([inputs[name], 0 * more], 1)
        return (model or self.model)(**{**inputs, **extended}, use_cache=False).logits[0]


def new_model(family, **text_changes):
    model_type, text, others = FAMILIES[family]
    config = transformers.AutoConfig.for_model(model_type, text_config=TINY | text | text_changes, **others)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    draw_weights(model, config.text_config.model_type)
    for name, buffer in model.named_buffers():
        if "std_" in name:
            buffer.uniform_(0.05, 0.1)
    return model


def save_seeing(folder, family, **text_changes):
    model = new_model(family, **{"max_position_embeddings": 512} | text_changes)
    model.save_pretrained(folder)
    processor, placeholder = new_processor(model.config.model_type)
    processor.tokenizer.chat_template = TEMPLATE.replace("PLACEHOLDER", placeholder)
    processor.tokenizer.save_pretrained(folder)
    if isinstance(processor, _WithoutVideo):
        processor.image_processor.save_pretrained(folder)
    else:
        processor.save_pretrained(folder)
    return Seeing(folder, model, processor, placeholder)


class _WithoutVideo:
    """transformers' processors for video need torchvision."""

    def check_argument_for_proper_class(self, argument_name, argument):
        pass


def _without_video(base, **parts):
    return type(base.__name__, (_WithoutVideo, base), {})(video_processor=None, **parts)


def new_processor(model_type):
    """Return transformers' processor, and what a prompt has for each image."""
    square = {"height": 32, "width": 32}
    if model_type.startswith("qwen"):
        tokenizer = byte_tokenizer(special_markers=[*_QWEN_TOKENS, "<|video_pad|>"])
        images = transformers.Qwen2VLImageProcessor(patch_size=4, size={"shortest_edge": 64, "longest_edge": 3200})
        base = transformers.Qwen2_5_VLProcessor if model_type == "qwen2_5_vl" else transformers.Qwen3VLProcessor
        return _without_video(base, image_processor=images, tokenizer=tokenizer), "".join(_QWEN_TOKENS)
    if model_type == "gemma4":
        audio = {"boa_token": "<|audio>", "audio_token": "<|audio|>", "eoa_token": "<audio|>"}
        tokenizer = _with_named_tokens(boi_token="<|image>", image_token="<|image|>", eoi_token="<image|>", **audio)
        images = transformers.Gemma4ImageProcessor(patch_size=4, max_soft_tokens=70)
        parts = {"image_processor": images, "tokenizer": tokenizer, "feature_extractor": None}
        return _without_video(transformers.Gemma4Processor, **parts), "<|image|>"
    if model_type == "gemma3":
        tokenizer = _with_named_tokens(boi_token="<start_of_image>", image_token="<soft>", eoi_token="<end_of_image>")
        tokenizer.add_tokens(["\n\n", "\n\n\n"])  # as in its own vocabulary
        images = transformers.Gemma3ImageProcessor(size=square)
        return transformers.Gemma3Processor(images, tokenizer, image_seq_length=16), "<start_of_image>"
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    tokenizer = byte_tokenizer(special_markers=["<fake_token_around_image>", "<image>", "<global-img>", *tiles])
    if model_type == "idefics3":
        images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
        return transformers.Idefics3Processor(images, tokenizer, image_seq_len=16), "<image>"
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=square)
    options = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    return transformers.LlavaProcessor(images, tokenizer, **options), "<image>"


def _with_named_tokens(**tokens):
    tokenizer = byte_tokenizer(special_markers=tokens.values())
    tokenizer._set_model_specific_special_tokens(tokens)
    tokenizer.init_kwargs["model_specific_special_tokens"] = tokens
    return tokenizer


def noise(width, height, seed=0):
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def saved(picture, kind="PNG", **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data if isinstance(data, bytes) else saved(data)).decode()


def image_part(url):
    return {"type": "image_url", "image_url": {"url": url}}
