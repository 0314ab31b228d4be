"""Experts are read many at a time. That must give what reading them one by one gives."""

from types import SimpleNamespace
from unittest import mock

import pytest
import safetensors
import torch
from models.test_formats import FORMATS, GPTQ, fp8, gptq
from safetensors.torch import save_file

from tokenmill import ConfigError
from tokenmill.kernels.collectives import Group
from tokenmill.kernels.twins.quantized import dequantize
from tokenmill.kernels.weights import in_blocks
from tokenmill.models.formats import load_stack, load_weight, read_quantization
from tokenmill.models.layers import expert_weights
from tokenmill.models.layers.expert_weights import load_expert_weights
from tokenmill.models.loading import checkpoint, upload
from tokenmill.models.loading.loader import Loader
from tokenmill.models.sharding import Shard, slice_of
from tokenmill.models.spec import Names

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
NUM_EXPERTS = 5
HIDDEN_SIZE = 64
WIDTH = 192
SHAPES = {"gate": (WIDTH, HIDDEN_SIZE), "up": (WIDTH, HIDDEN_SIZE), "down": (HIDDEN_SIZE, WIDTH)}
SPEC = SimpleNamespace(
    hidden_size=HIDDEN_SIZE,
    experts=SimpleNamespace(
        width=WIDTH, projections=tuple(SHAPES), routing=SimpleNamespace(num_experts=NUM_EXPERTS), has_biases=False
    ),
)


def plain(shape):
    return None, {"weight": torch.randn(shape).bfloat16()}


def shuffled(shape):
    return gptq(shape, is_shuffled=True)


def with_tensors(quantize, **tensors):
    return lambda shape: (None, quantize(shape)[1] | {name: tensor.clone() for name, tensor in tensors.items()})


@pytest.fixture(autouse=True)
def _small_stacks(monkeypatch):
    """Three projections at a time, so that a stack also ends between an expert's gate and its up."""
    monkeypatch.setattr(expert_weights, "_MAX_STACK_ELEMENTS", 3 * WIDTH * HIDDEN_SIZE)


def save_experts(folder, quantize, exceptions=None):
    """Deal the experts to two files in turn. `exceptions` has other quantizers, by names such as "2.gate"."""
    torch.manual_seed(0)
    files = [{}, {}]
    for index in range(NUM_EXPERTS):
        for projection, shape in SHAPES.items():
            name = f"{index}.{projection}"
            _, tensors = (exceptions or {}).get(name, quantize)(shape)
            files[index % 2] |= {f"mlp.experts.{name}.{key}": each.contiguous() for key, each in tensors.items()}
    stored = {}
    for number, tensors in enumerate(files):
        path = folder / f"{number}.safetensors"
        save_file(tensors, path)
        stored |= {tensor.name: tensor for tensor in checkpoint._list_tensors(path)}
    return stored


def make_loader(folder, stored, settings, requested=None, split="whole", device="cpu"):
    ranks = Group()
    if split != "whole":
        ranks.rank = 1
        ranks.size = 2
    quantization = read_quantization(folder, {"quantization_config": settings}, requested)
    shard = Shard(ranks, splits_experts=split == "by expert")
    return Loader(stored, Names(), torch.device(device), torch.float32, quantization, show_progress=False, shard=shard)


def as_dense(weight):
    return weight if isinstance(weight, torch.Tensor) else dequantize(weight, torch.float32)


def assert_stacked_equals_single(*arguments, **options):
    loader = make_loader(*arguments, **options)
    weights = load_expert_weights(loader, "mlp", SPEC)
    loader.finish()

    loader = make_loader(*arguments, **options)
    share = None if loader.shard.splits_experts else loader.shard.share_of_width(WIDTH, bool(loader.quantization))
    up_slice = slice_of(WIDTH, HIDDEN_SIZE, rows=share)
    slices = {"gate": up_slice, "up": up_slice, "down": slice_of(HIDDEN_SIZE, WIDTH, columns=share)}
    groups = [["gate", "up"], ["down"]] if len(weights.gate_and_up) == 1 else [["gate"], ["up"], ["down"]]
    for stacked, projections in zip([*weights.gate_and_up, weights.down], groups, strict=True):
        matrices = as_dense(stacked.weight).unflatten(0, (len(weights.local_experts), len(projections), -1))
        for position, index in enumerate(weights.local_experts):
            for matrix, projection in zip(matrices[position], projections, strict=True):
                single = load_weight(loader, f"mlp.experts.{index}.{projection}", slices[projection])
                assert matrix.equal(as_dense(single))
                unshuffled = list(slices[projection].columns)
                order = getattr(single, "input_order", None)
                expected = unshuffled if order is None else order.tolist()
                found = unshuffled if stacked.input_orders is None else stacked.input_orders[position].tolist()
                assert found == expected
    return weights


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", [*FORMATS, "plain", "fp8 on load"])
def test_every_format(tmp_path, name, device):
    settings, quantize = FORMATS.get(name, (None, plain))
    requested = "fp8" if name == "fp8 on load" else None
    stored = save_experts(tmp_path, quantize)
    for split in ("whole", "by width", "by expert"):
        weights = assert_stacked_equals_single(tmp_path, stored, settings, requested, split, device)
        assert len(weights.gate_and_up) == (2 if "act-order" in name else 1)
        assert bool(weights.down.gather_inputs) == ("act-order" in name and split == "by width")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["awq", "fp8-block", "fp8-channel", "plain"])
def test_dummy_weights(tmp_path, name, device):
    settings, _ = FORMATS.get(name, (None, None))
    assert_stacked_equals_single(tmp_path, None, settings, split="by width", device=device)


def test_dummy_fp8_weights_have_a_scale_for_each_block_on_any_ranks(tmp_path):
    loader = make_loader(tmp_path, None, {"quant_method": "fp8", "weight_block_size": [128, 128]})
    assert in_blocks(load_stack(loader, ["a", "b"], slice_of(256, 256)).weight).scales.shape == (4, 2)
    whole = load_weight(loader, "a", slice_of(320, 256))
    part = load_weight(loader, "a", slice_of(320, 256, rows=range(160, 320)))
    assert as_dense(part).equal(as_dense(whole)[160:])


def test_gate_and_up_that_share_an_order_are_one_weight(tmp_path):
    def shuffled_alike(shape):
        torch.manual_seed(0)
        return shuffled(shape)

    stored = save_experts(tmp_path, gptq, {"3.gate": shuffled_alike, "3.up": shuffled_alike})
    [gate_and_up] = assert_stacked_equals_single(tmp_path, stored, GPTQ).gate_and_up
    assert gate_and_up.input_orders.shape == (NUM_EXPERTS, HIDDEN_SIZE)


@pytest.mark.parametrize(
    ("name", "exceptions"),
    [
        ("gptq", {"1.gate": shuffled, "4.down": shuffled}),
        ("gptq", {f"{index}.up": plain for index in range(NUM_EXPERTS)}),
        ("gptq", {f"{index}.up": lambda shape: gptq(shape, bits=8) for index in range(NUM_EXPERTS)}),
        ("gptq", {"2.down": with_tensors(gptq, bias=torch.zeros(HIDDEN_SIZE))}),
        ("gptq", {"2.down": with_tensors(gptq, scales=torch.rand(WIDTH // 32, HIDDEN_SIZE))}),
        ("fp8-static", {"1.up": lambda shape: fp8(shape, (1, 0)), "3.down": lambda shape: fp8(shape, (1, 0))}),
    ],
)
def test_experts_that_are_not_alike(tmp_path, name, exceptions):
    settings, quantize = FORMATS[name]
    stored = save_experts(tmp_path, quantize, exceptions)
    for split in ("whole", "by width"):
        assert_stacked_equals_single(tmp_path, stored, settings, split=split)


@pytest.mark.parametrize(
    ("quantize", "message"),
    [
        (plain, "experts of mlp are quantized in different ways"),
        (lambda shape: gptq(shape, group=64), "experts of mlp are quantized in different ways"),
        (lambda shape: (None, {}), "lacks the tensor mlp.experts.1.down.weight"),
        (with_tensors(gptq, qzeros=torch.zeros(3, 9).int()), r"mlp.experts.1.down.qzeros is torch.int32 \[3, 9\]"),
        (with_tensors(gptq, g_idx=torch.zeros(WIDTH).int()), "mlp.experts.1.down.g_idx does not deal"),
        (with_tensors(gptq, bias=torch.ones(HIDDEN_SIZE)), "holds mlp.experts.1.down.bias"),
    ],
)
def test_a_wrong_expert_is_refused(tmp_path, quantize, message):
    stored = save_experts(tmp_path, gptq, {"1.down": quantize})
    with pytest.raises(ConfigError, match=message):
        load_expert_weights(make_loader(tmp_path, stored, GPTQ), "mlp", SPEC)


def test_a_stack_opens_each_file_once(tmp_path):
    loader = make_loader(tmp_path, save_experts(tmp_path, plain), None)
    checkpoint.close_files()
    with mock.patch("safetensors.safe_open", wraps=safetensors.safe_open) as safe_open:
        loader.read_stack([f"mlp.experts.{index}.up.weight" for index in range(NUM_EXPERTS)], None)
    assert safe_open.call_count == 2


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", [(), (0, 4), (700,), (37, 10), (3, 500)])
def test_pieces_and_threads_may_end_anywhere_in_a_tensor(monkeypatch, shape, device):
    monkeypatch.setattr(upload, "_PIECE_BYTES", 900)
    monkeypatch.setattr(upload, "_MIN_TASK_BYTES", 100)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    tensors = [torch.randn(*shape, 2).bfloat16()[..., 0] for _ in range(7)]
    uploader = upload.Uploader(torch.device(device))
    assert uploader.stack(tensors).cpu().equal(torch.stack(tensors))
    uploader.close()
