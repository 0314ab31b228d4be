"""transformers' processors resize a picture and cut it into patches. They also say which tokens stand for it."""

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from tokenmill.core.config import EngineConfig, ModelSource
from tokenmill.core.errors import ConfigError, InvalidRequestError, suggestion
from tokenmill.core.images import MAX_IMAGE_TOKENS, Array, Image
from tokenmill.core.model_files import encoding_advice, fetch, read_json

_FILES = ("preprocessor_config.json", "processor_config.json")
_NUMBERS_PER_COST = 2048  # a tower reads this many colour values in the time that its decoder takes for a token
_QWEN_TYPES = ("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")


@dataclass(frozen=True, eq=False)
class Picture:
    """An image that is ready for a prompt."""

    image: Image
    token_ids: list[int]  # that take the place of its marker
    width: int = 0  # as in Span

    @property
    def num_bytes(self) -> int:
        return sum(array.data.nbytes for array in self.image.inputs.values())


class Processor:
    marker_id: int  # stands for a whole image in a prompt
    feature_id: int  # stands for one row of its features
    placeholder_ids: list[int]  # what a chat template writes for an image
    _image_processor: Any

    def process(self, picture: PIL.Image.Image, options: Mapping[str, Any]) -> Picture:
        raise NotImplementedError

    def check_options(self, options: Mapping[str, Any]) -> None:
        """transformers would ignore those that it does not know."""
        known = self._option_names()
        for name in options:
            if name not in known:
                message = f"This model's mm_processor_kwargs have no {str(name)[:80]!r}.{suggestion(str(name), known)}"
                raise InvalidRequestError(message, "mm_processor_kwargs")

    def _option_names(self) -> Collection[str]:
        return self._image_processor.valid_kwargs.__annotations__.keys() - {"return_tensors", "device"}

    def _to_picture(self, inputs: Mapping[str, NDArray[Any]], token_ids: list[int], width: int = 0) -> Picture:
        digest = hashlib.sha256(repr(token_ids).encode())
        arrays = {}
        for name, values in sorted(inputs.items()):
            arrays[name] = Array(values.dtype.name, values.shape, values.ravel().view(np.uint8).data)
            digest.update(f"{name} {values.dtype} {values.shape}".encode())
            digest.update(arrays[name].data)
        cost = max(values.size for values in inputs.values()) // _NUMBERS_PER_COST
        return Picture(Image(digest.digest(), arrays, token_ids.count(self.feature_id), cost), token_ids, width)


class GeneralProcessor(Processor):
    """It lets the model's whole processor write the tokens."""

    def __init__(self, processor: Any, hf_config: Any, floats: type) -> None:
        self._processor = processor
        self._image_processor = processor.image_processor
        self._floats = floats
        self.marker = str(processor.image_token)
        self.marker_id = processor.tokenizer.convert_tokens_to_ids(self.marker)
        self.feature_id = hf_config.image_token_id
        self.placeholder_ids = [self.marker_id]

    def process(self, picture: PIL.Image.Image, options: Mapping[str, Any]) -> Picture:
        inputs = self.model_inputs(picture, options, self.marker)
        token_ids = inputs.pop("input_ids")[0].tolist()
        of_image = {name: each for name, each in inputs.items() if name != "attention_mask" and "token_" not in name}
        return self._to_picture(_compact(of_image, self._floats), token_ids)

    def model_inputs(self, picture: PIL.Image.Image, options: Mapping[str, Any], text: str) -> Any:
        return self._processor(
            text=[text], images=[[picture]], add_special_tokens=False, return_tensors="pt", **options
        )


# The whole processors of these two also take video, and so cannot be loaded without torchvision.
class _Gemma4Processor(Processor):
    def __init__(self, image_processor: Any, hf_config: Any, floats: type) -> None:
        self._image_processor = image_processor
        self._floats = floats
        self._around = hf_config.boi_token_id, hf_config.eoi_token_id
        self.marker_id = self.feature_id = hf_config.image_token_id
        self.placeholder_ids = [self.marker_id]

    def process(self, picture: PIL.Image.Image, options: Mapping[str, Any]) -> Picture:
        inputs = self._image_processor([picture], return_tensors="pt", **options)
        features = [self.feature_id] * int(inputs.pop("num_soft_tokens_per_image")[0])
        return self._to_picture(_compact(inputs, self._floats), [self._around[0], *features, self._around[1]])


class _QwenProcessor(Processor):
    """Its patches stay bytes, and hold one frame instead of two alike. That is an eighth of the usual size."""

    def __init__(self, image_processor: Any, hf_config: Any) -> None:
        self._image_processor = image_processor
        self.marker_id = self.feature_id = hf_config.image_token_id
        self.placeholder_ids = [hf_config.vision_start_token_id, self.marker_id, hf_config.vision_end_token_id]

    def process(self, picture: PIL.Image.Image, options: Mapping[str, Any]) -> Picture:
        processor = self._image_processor
        options = dict(options)
        size = options.pop("size", None) or {}
        least = options.pop("min_pixels", None) or size.get("shortest_edge") or processor.size["shortest_edge"]
        most = options.pop("max_pixels", None) or size.get("longest_edge") or processor.size["longest_edge"]
        if least > MAX_IMAGE_TOKENS * (processor.patch_size * processor.merge_size) ** 2:
            raise ValueError(f"min_pixels would give more than {MAX_IMAGE_TOKENS} tokens")
        options["size"] = {"shortest_edge": min(least, most), "longest_edge": most}
        as_bytes = {"do_rescale": False, "do_normalize": False, "temporal_patch_size": 1, "return_tensors": "pt"}
        inputs = processor([picture], **options, **as_bytes)
        _, height, width = inputs["image_grid_thw"][0].tolist()
        deviations = np.broadcast_to(np.float32(processor.image_std if processor.do_normalize else 1), 3)
        arrays = {
            "patches": inputs["pixel_values"].numpy().astype(np.uint8).reshape(height * width, 3, -1),
            "scales": np.float32(processor.rescale_factor if processor.do_rescale else 1) / deviations,
            "offsets": -np.float32(processor.image_mean if processor.do_normalize else 0) / deviations,
            "grid": np.array([height, width]),
        }
        side = processor.merge_size
        return self._to_picture(arrays, [self.feature_id] * (height * width // side**2), width // side)

    def _option_names(self) -> Collection[str]:
        return "min_pixels", "max_pixels", "size", "do_resize", "resample"


def has_processor(source: ModelSource) -> bool:
    folder = fetch(source, _FILES)
    return any((folder / name).exists() for name in _FILES)


def load_processor(config: EngineConfig, is_float32: bool = True) -> Processor:
    folder = fetch(config.source)
    try:
        return _load(folder, config.trust_remote_code, np.float32 if is_float32 else np.float16)
    except Exception as error:
        for name in _FILES:  # this says more than transformers does
            if (folder / name).exists():
                read_json(folder / name)
        message = f"The image processor in {folder} could not be loaded: {error}\n{encoding_advice(folder)}"
        raise ConfigError(message.rstrip()) from error


def blank_picture(side: int) -> PIL.Image.Image:
    return PIL.Image.linear_gradient("L").resize((side, side)).convert("RGB")


def _load(folder: Path, trust_remote_code: bool, floats: type) -> Processor:
    import transformers  # this takes seconds

    hf_config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    if hf_config.model_type in _QWEN_TYPES:
        return _QwenProcessor(transformers.AutoImageProcessor.from_pretrained(folder), hf_config)
    if hf_config.model_type == "gemma4":
        return _Gemma4Processor(transformers.AutoImageProcessor.from_pretrained(folder), hf_config, floats)
    # SmolVLM 2's own class only adds video to this one.
    kind = transformers.Idefics3Processor if hf_config.model_type == "smolvlm" else transformers.AutoProcessor
    return GeneralProcessor(kind.from_pretrained(folder, trust_remote_code=trust_remote_code), hf_config, floats)


def _compact(tensors: Mapping[str, Any], floats: type) -> dict[str, NDArray[Any]]:
    arrays = {}
    for name, tensor in tensors.items():
        values = np.asarray(tensor)
        if name.endswith("mask"):
            values = values.astype(np.bool_)
        arrays[name] = values.astype(floats, copy=False) if values.dtype.kind == "f" else values
    return arrays
