"""Towers that run through transformers' own modules."""

import contextlib
import inspect
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from tokenmill.core.config import EngineConfig
from tokenmill.core.errors import ConfigError, is_out_of_memory
from tokenmill.core.images import Image
from tokenmill.core.log import logger
from tokenmill.images.processors import GeneralProcessor, Processor, blank_picture, load_processor
from tokenmill.models.formats import load_dense
from tokenmill.models.loading.loader import Loader
from tokenmill.models.sight import Sight, on_host, usual_name
from tokenmill.models.spec import VisionSpec

_REHEARSED_SIDE = 2048  # in pixels. These towers cut a picture to a bounded size
_CHECKED_SIDE = 224
_TOLERANCE = 1e-3  # both ways run the same operations


class TransformersTower:
    def __init__(self, model: Any, config: EngineConfig, device: torch.device, dtype: torch.dtype) -> None:
        self._model = model
        self._config = config
        self._device = device
        self._dtype = dtype
        self._input_names = inspect.signature(model.get_image_features).parameters.keys()

    def encode(self, images: list[Image]) -> list[Tensor]:
        return [self._encode(image) for image in images]

    def rehearse(self, num_tokens: int) -> None:
        with contextlib.suppress(ConfigError):  # without a processor, no image will come
            processor = load_processor(self._config)
            self._encode(processor.process(blank_picture(_REHEARSED_SIDE), {"do_resize": True}).image)

    def tensors_of(self, image: Image) -> dict[str, Tensor]:
        tensors = {name: on_host(array, self._device) for name, array in image.inputs.items()}
        tensors = {name: tensor.to(self._device, non_blocking=True) for name, tensor in tensors.items()}
        return {name: each.to(self._dtype) if each.is_floating_point() else each for name, each in tensors.items()}

    def _encode(self, image: Image) -> Tensor:
        inputs = {name: tensor for name, tensor in self.tensors_of(image).items() if name in self._input_names}
        parts = self._model.get_image_features(**inputs, return_dict=True).pooler_output
        features = torch.cat([part.reshape(-1, part.shape[-1]) for part in parts]).to(self._dtype)
        if len(features) != image.num_tokens:
            raise ValueError(f"the tower gives {len(features)} tokens, and the processor {image.num_tokens}.")
        return features[:, None]


def load_tower(config: EngineConfig, folder: Path, vision: VisionSpec, loader: Loader) -> TransformersTower:
    """Build transformers' whole model without weights, and give them only to the tower."""
    model_config = transformers.AutoConfig.from_pretrained(folder)
    # Unlike on the meta device, the buffers that no checkpoint stores are computed.
    with register_module_parameter_registration_hook(_without_memory):  # type: ignore[arg-type]
        model = transformers.AutoModel.from_config(model_config, dtype=loader.dtype)
    for module_name in vision.modules:
        module = model.get_submodule(module_name)
        # Backwards, so that a bias is read before its weight. One that is left then is taken for a quantizer's.
        empty = reversed(module.state_dict().items())
        state = {name: _load(loader, usual_name(f"{module_name}.{name}"), each) for name, each in empty}
        module.load_state_dict(state, assign=True)
        module.to(loader.device)
    return TransformersTower(model.eval().requires_grad_(False), config, loader.device, loader.dtype)


def find_sight(model: Any, config: EngineConfig, device: torch.device, dtype: torch.dtype) -> Sight | None:
    """A family that is not built in takes images if their features do no more than replace placeholders."""
    if not config.max_images or not hasattr(model, "get_image_features"):
        return None
    try:
        tower = TransformersTower(model, config, device, dtype)
        _check_replacement(model, tower, load_processor(config))
    except Exception as error:  # hundreds of models can fail in as many ways
        if is_out_of_memory(error):
            raise
        logger.warning("%s serves text only: %s", config.source.name, error)
        return None
    return Sight(VisionSpec(tower="transformers"), tower)


@torch.inference_mode()
def _check_replacement(model: Any, tower: TransformersTower, processor: Processor) -> None:
    if not isinstance(processor, GeneralProcessor):
        raise ConfigError("its positions or its attention depend on where the images are.")
    picture = blank_picture(_CHECKED_SIDE)
    image = processor.process(picture, {}).image
    inputs = processor.model_inputs(picture, {}, f"Look: {processor.marker} What is it?").to(model.device)
    inputs |= tower.tensors_of(image)
    expected = model(**inputs, use_cache=False).logits.float()
    token_ids = inputs["input_ids"]
    is_image = token_ids == processor.feature_id
    embeds = model.get_input_embeddings()(token_ids.masked_fill(is_image, 0))
    embeds[is_image] = tower.encode([image])[0][:, 0]
    logits = model(inputs_embeds=embeds, use_cache=False).logits.float()
    if not (logits - expected).std() <= _TOLERANCE * expected.std():
        raise ConfigError("its images do more than replace the embeddings of their placeholders.")


def _without_memory(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
    return nn.Parameter(parameter.to("meta"), requires_grad=False)


def _load(loader: Loader, name: str, like: Tensor) -> Tensor:
    if like.ndim == 2 and name.endswith(".weight") and loader.quantization:
        return load_dense(loader, name.removesuffix(".weight"), *like.shape)
    return loader.load(name, *like.shape)
