"""A transformers model behind the `Model` interface, and the check that paged attention leaves its logits alone."""

from typing import Any

import torch
import transformers
from torch import Tensor, nn

from tokenmill.core.errors import ConfigError
from tokenmill.core.log import logger
from tokenmill.kernels.batch import Batch
from tokenmill.kernels.interface import Kernels
from tokenmill.kernels.routing import Routing
from tokenmill.models.cache_plan import LayerCache, plan_plain_cache
from tokenmill.models.fallback.attention import IMPLEMENTATION, ForwardPass, rehearsal_batch
from tokenmill.models.fallback.weights import TransformersWeights
from tokenmill.models.layers.classifier import ClassifierHead
from tokenmill.models.layers.per_layer import PerLayerInputs
from tokenmill.models.lora import LoraLayer
from tokenmill.models.sharding import slice_of
from tokenmill.models.sight import Sight

_CHECK_STEPS = ([3, 2], [1, 1], [3, 4], [1, 1])  # how many tokens each of two sequences brings to each step
_CHECK_LENGTH = 8
_MIN_TOLERANCE = 1e-4
_MAX_TOLERANCE = 0.5
_NOISE_MARGIN = 4


class TransformersDecoder:
    can_be_captured = False
    is_causal = True
    classifier: ClassifierHead | None = None
    sight: Sight | None = None
    routing: Routing | None = None
    per_layer: PerLayerInputs | None = None

    def __init__(self, kernels: Kernels, model: Any, can_generate: bool) -> None:
        """Take a model with eager attention, and refuse it if paged attention gives other logits."""
        self._kernels = kernels
        self._model = model
        self._body = body_of(model)
        self._embed = model.get_input_embeddings()
        self.embeddings: Tensor = self._embed.weight
        self.weights = [TransformersWeights(model).weights]
        self.can_generate = can_generate
        self._switch_to_paged_attention()
        self.lora_layers = [
            _attach_lora_layer(kernels, name, module)
            for name, module in model.named_modules()
            if type(module) is nn.Linear and ".experts." not in name  # an expert sees only some of the tokens
        ]

    def embed(self, token_ids: Tensor) -> Tensor:  # [num_tokens] -> [num_tokens, hidden_size]
        return self._embed(token_ids)

    def __call__(self, embeds: Tensor, caches: list[LayerCache], batch: Batch) -> Tensor:
        output = ForwardPass(kernels=self._kernels, caches=caches, batch=batch).run(self._body, embeds)
        return output.last_hidden_state[0]

    def head(self, states: Tensor, out: Tensor) -> Tensor:  # out: [num_states, vocab_size], float32
        if not self.can_generate:
            return out.zero_()
        return out.copy_(_run_head(self._model, self._body, self._output_type, states))

    @torch.inference_mode()
    def _switch_to_paged_attention(self) -> None:
        generator = torch.Generator().manual_seed(0)
        vocab_size = len(self.embeddings)
        # Keep clear of special tokens, which gather at both ends of a vocabulary.
        token_ids = vocab_size // 8 + torch.randint(vocab_size // 4, (2, _CHECK_LENGTH), generator=generator)
        token_ids = token_ids.to(self.embeddings.device)

        expected = self._eager_logits(input_ids=token_ids)
        _check_vocabulary(self._model, expected)
        if not expected.isfinite().all():
            raise ConfigError(f"its own logits are not finite in {self.embeddings.dtype}. Try a wider dtype.")
        tolerance = self._measure_tolerance(token_ids, generator)

        self._body.set_attn_implementation(IMPLEMENTATION)
        error = _distance(self._rehearse(token_ids), expected)
        if not error <= tolerance:  # NaN fails too
            raise ConfigError(
                f"with paged attention its logits differ from its own by {error:.2%}, where rounding explains "
                f"{tolerance:.2%}. It needs more than embeddings, positions and cached keys and values."
            )

    def _eager_logits(self, **inputs: Tensor) -> Tensor:  # [num_tokens, vocab_size]
        return self._model(**inputs, use_cache=False).logits.flatten(0, 1).float()

    def _measure_tolerance(self, token_ids: Tensor, generator: torch.Generator) -> float:
        """Models amplify rounding very unequally, so see how far noise of that size in the inputs moves the logits."""
        embeds = self._embed(token_ids)
        noise = 1 + torch.randn(embeds.shape, generator=generator) * torch.finfo(embeds.dtype).eps
        noisy_embeds = (embeds * noise.to(embeds.device)).to(embeds.dtype)
        plain = self._eager_logits(inputs_embeds=embeds)
        noisy = self._eager_logits(inputs_embeds=noisy_embeds)
        tolerance = _NOISE_MARGIN * _distance(noisy, plain)
        return min(max(tolerance, _MIN_TOLERANCE), _MAX_TOLERANCE)

    def _rehearse(self, token_ids: Tensor) -> Tensor:  # [2, _CHECK_LENGTH] -> [num_tokens, vocab_size]
        """Compute the logits in steps, as a worker would, and learn the model's shapes on the way."""
        logits = torch.empty(token_ids.numel(), len(self.embeddings), dtype=torch.float32, device=token_ids.device)
        caches: list[LayerCache] = []
        starts = [0, 0]
        for counts in _CHECK_STEPS:
            batch = rehearsal_batch(starts, counts, _CHECK_LENGTH, token_ids.device)
            embeds = self._embed(token_ids.flatten()[batch.slots])
            forward = ForwardPass(kernels=Kernels(), caches=caches, batch=batch)
            output = forward.run(self._body, embeds)
            states = output.last_hidden_state[0]
            _check_shapes(self._body, forward, embeds, states)
            self._output_type = type(output)
            logits[batch.slots] = _run_head(self._model, self._body, self._output_type, states.to(embeds.dtype)).float()
            starts = [start + count for start, count in zip(starts, counts, strict=True)]

        shape = forward.head_shapes[0]
        self.num_heads = shape.num_heads
        self.cache_plan = plan_plain_cache(len(caches), shape.num_kv_heads, shape.head_dim)
        return logits


@torch.inference_mode()
def dry_run(skeleton: Any) -> None:
    """Run a model on the meta device, to refuse before its weights are fetched what the real check would refuse."""
    body = body_of(skeleton)
    batch = rehearsal_batch(starts=[0], counts=[2], max_length=2, device=torch.device("meta"))
    forward = ForwardPass(kernels=Kernels(), caches=[], batch=batch)
    try:
        embeds = skeleton.get_input_embeddings()(batch.slots)
        output = forward.run(body, embeds)
        states = output.last_hidden_state[0]
        _check_shapes(body, forward, embeds, states)
        _check_vocabulary(skeleton, _run_head(skeleton, body, type(output), states))
    except ConfigError:
        raise
    except Exception:  # some modules need their inputs' values; the check with real weights will judge those
        logger.debug("The dry run of %s stopped early.", type(skeleton).__name__, exc_info=True)


def body_of(model: Any) -> Any:
    """Return the innermost model that holds the embeddings: the layers, without a head or an image encoder."""
    embed = model.get_input_embeddings()
    submodels = [module for module in model.modules() if isinstance(module, transformers.PreTrainedModel)]
    with_embeddings = [submodel for submodel in submodels if embed in submodel.modules()]
    return with_embeddings[-1]


def _run_head(model: Any, body: Any, output_type: type, states: Tensor) -> Tensor:
    """Each model scales and caps its logits in its own forward. Run that, with a body that just returns `states`."""
    body.forward = lambda *_, **__: output_type(last_hidden_state=states[None])
    try:
        return model(inputs_embeds=states[None], use_cache=False).logits[0]
    finally:
        del body.forward


def _check_vocabulary(model: Any, logits: Tensor) -> None:
    num_embeddings = len(model.get_input_embeddings().weight)
    if logits.shape[1] != num_embeddings:
        raise ConfigError(f"it has {num_embeddings} embeddings, but {logits.shape[1]} logits.")


def _check_shapes(body: Any, forward: ForwardPass, embeds: Tensor, states: Tensor) -> None:
    """Refuse a model whose finished pass does not fit a worker's caches and buffers."""
    num_layers = getattr(body.config, "decoder_layers", getattr(body.config, "num_hidden_layers", 1))
    if len(forward.head_shapes) < num_layers:
        raise ConfigError("some of its layers bypass transformers' attention interface.")
    if len(set(forward.head_shapes)) > 1:
        raise ConfigError("its layers differ in the number or the size of their heads.")
    if states.shape != embeds.shape:
        raise ConfigError("its embeddings and its last hidden states differ in size.")


def _attach_lora_layer(kernels: Kernels, name: str, module: nn.Linear) -> LoraLayer:
    lora_layer = LoraLayer(kernels, {name: slice_of(module.out_features, module.in_features)})

    def add_adapters(_: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if lora_layer.assignment:
            x = inputs[0].reshape(-1, lora_layer.num_inputs).contiguous()
            lora_layer.add(x, output.view(-1, output.shape[-1]))

    module.register_forward_hook(add_adapters)
    return lora_layer


def _distance(logits: Tensor, expected: Tensor) -> float:
    """Return the median token's relative error: rounding may send a few tokens to other experts."""
    errors = (logits - expected).std(1) / expected.std(1).clamp(min=1e-20)
    return errors.median().item()
