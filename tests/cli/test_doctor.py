"""The doctor's figures are held to real engines and checkpoints. Its GPUs are made up."""

import json
import re
import shutil
import weakref
from types import SimpleNamespace

import pytest
import torch
from models.test_formats import GPTQ, GROUP, save_quantized, tensors_config
from support import DEEPSEEK, ENGINE, HYBRID_EXPERTS, IDLE_GPU, SPARSE, save_tiny, start
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig

from tokenmill import LLM, EngineArgs
from tokenmill.cli.doctor.activations import peak_bytes
from tokenmill.cli.doctor.fit import forecast
from tokenmill.cli.doctor.footprint import META, _ShapeLoader, measure
from tokenmill.cli.main import main
from tokenmill.kernels.batch import Batch
from tokenmill.kernels.collectives import Group
from tokenmill.kernels.interface import Kernels
from tokenmill.models.built_in import read_description
from tokenmill.models.families import describe
from tokenmill.models.layers.decoder_layer import load_layer
from tokenmill.models.load import read_blueprint
from tokenmill.models.sharding import Shard
from tokenmill.settings.translate import translate

GIB = 1 << 30
LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "bfloat16", "vocab_size": 128256,
    "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32,
    "num_key_value_heads": 8, "max_position_embeddings": 131072,
}  # fmt: skip
DEEPSEEK_V32 = {
    "architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v32", "dtype": "bfloat16",
    "hidden_size": 7168, "intermediate_size": 18432, "num_hidden_layers": 2, "first_k_dense_replace": 1,
    "num_attention_heads": 128, "n_routed_experts": 32, "vocab_size": 129280,
}  # fmt: skip


def foresee(folder, **options):
    return forecast(translate(EngineArgs(folder, **ENGINE | options)).engine, torch.device("cpu"))


@pytest.fixture
def doctor(capsys):
    def call(*arguments):
        status = main(["doctor", *map(str, arguments)])
        out, err = capsys.readouterr()
        return status, " ".join(out.split()), err

    return call


@pytest.fixture
def llama_8b(tmp_path):
    """Without weights, which the doctor must not need."""
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    return tmp_path


@pytest.fixture
def pretend_gpu(monkeypatch):
    def pretend(gibibytes, major):
        card = SimpleNamespace(name="Card", total_memory=gibibytes * GIB, major=major, minor=0)
        answers = {"is_available": True, "device_count": 1, "current_device": 0, "get_device_properties": card}
        answers |= {"get_device_capability": (major, 0), "mem_get_info": (card.total_memory,) * 2}
        for name, answer in (answers | IDLE_GPU).items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
        if major >= 8:  # no kernel can be tried on it
            monkeypatch.setattr("tokenmill.cli.doctor.machine.choose_kernels", lambda _: Kernels())

    return pretend


@pytest.mark.parametrize(
    ("family", "changes", "options"),
    [
        ("llama", {"tie_word_embeddings": True}, {"kv_cache_dtype": "fp8"}),
        ("deepseek_v3", DEEPSEEK | {"num_hidden_layers": 3}, {}),
        ("llama", {}, {"model_impl": "transformers"}),
        ("qwen3_5_moe_text", HYBRID_EXPERTS, {"kv_cache_memory_bytes": 1 << 20, "max_num_seqs": None}),
        (
            "gemma2",
            {"sliding_window": 20, "head_dim": 16},
            {"num_gpu_blocks_override": 9, "max_num_batched_tokens": 32},
        ),
    ],
)
def test_weights_are_transformers_and_the_cache_is_the_engines(tmp_path, family, changes, options):
    model = save_tiny(tmp_path / "whole", family, **changes).model
    shutil.copytree(tmp_path / "whole", tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    found, info = foresee(tmp_path / "bare", **options), start(tmp_path / "whole", **options).frontend.info
    assert found.footprint.weight_bytes == pytest.approx(sum(each.nbytes for each in model.parameters()), rel=1e-3)
    capacity = info.capacity
    assert (found.num_slots, found.num_rows, found.length) == (
        capacity.num_slots,
        capacity.num_rows,
        info.max_model_len,
    )


def test_a_hybrid_models_state_is_counted(doctor, pretend_gpu, tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 32, "vocab_size": 248320}
    text_config = sizes | {"num_attention_heads": 16, "max_position_embeddings": 262144, "dtype": "bfloat16"}
    config = {"architectures": ["Qwen3_5ForConditionalGeneration"], "text_config": text_config}
    (tmp_path / "config.json").write_text(json.dumps(config))
    pretend_gpu(80, major=9)
    status, out, _ = doctor(tmp_path)
    assert status == 0 and "at 32 KiB a token" in out
    # 48 MiB of matrices and 1.125 of inputs fill 99 blocks. The rings add 1.5 and 0.76.
    assert "256 requests at once (12.94 GiB, at 51.76 MiB a request)" in out


def test_quantized_weights_count_as_packed(tmp_path):
    model = save_quantized(tmp_path, "gptq")
    packed = sum(each.numel() for name, each in model.named_parameters() if name.endswith("proj.weight"))
    plain = sum(each.numel() for each in model.parameters()) - packed
    found = foresee(tmp_path, hf_overrides={"quantization_config": GPTQ | {"group_size": GROUP}})
    assert found.footprint.weight_bytes == plain * 4 + packed // 2 + packed // GROUP * 2 * 4  # scales, zeros


def test_fp8_blocks_and_layers_that_a_quantizer_skipped_count_as_stored(llama_8b):
    def weigh(settings):
        return foresee(llama_8b, dtype="half", hf_overrides={"quantization_config": settings}).footprint.weight_bytes

    attention, mlps = 32 * 4096 * 10240, 32 * 3 * 4096 * 14336
    blocks = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    assert weigh(None) - weigh(blocks) == pytest.approx(attention + mlps, rel=1e-3)
    skipping = tensors_config("float", 8) | {"ignore": ["lm_head", "re:.*self_attn.*"]}
    assert weigh(None) - weigh(skipping) == pytest.approx(mlps, rel=1e-3)


def test_ranks_split_all_but_the_embeddings(llama_8b):
    whole, half = (foresee(llama_8b, dtype="half", tensor_parallel_size=size) for size in (1, 2))
    assert whole.footprint.weight_bytes == 8_030_261_248 * 2
    assert half.footprint.weight_bytes == pytest.approx(8_030_261_248 + 128256 * 4096, rel=1e-4)
    assert (whole.token_bytes, half.token_bytes) == (128 << 10, 64 << 10)


def test_uneven_stages_are_weighed_as_they_load(tmp_path):
    """The first stage has a dense layer and one with experts. The second must start at an indexer, and has four."""
    changes = SPARSE | {"num_hidden_layers": 6, "index_topk_pattern": "FSFSSS"}
    model = save_tiny(tmp_path, "glm_moe_dsa", **changes).model
    config = translate(EngineArgs(tmp_path, **ENGINE, pipeline_parallel_size=2)).engine
    body = model.model
    stages = [[body.embed_tokens, body.layers[:2], body.norm], [body.embed_tokens, body.layers[2:], model.lm_head]]
    expected = [sum(weight.nbytes for part in stage for weight in part.parameters()) for stage in stages]
    checked = []
    for stage in range(2):
        shard = Shard(stages=AbsentRanks(2, stage))
        read_blueprint(config, shard).build(Kernels(), torch.device("cpu"), torch.float32, checked.append)
    assert checked == pytest.approx(expected, rel=1e-2)
    assert foresee(tmp_path, pipeline_parallel_size=2).footprint.weight_bytes == pytest.approx(expected[1], rel=1e-2)


class AbsentRanks(Group):
    def __init__(self, size, rank=0):
        super().__init__()
        self.rank, self.size, self.is_alone = rank, size, size == 1

    def sum(self, x):
        return x

    def gather(self, x):
        return x.new_empty(self.size, *x.shape)

    def sum_own_rows(self, x):
        return x.new_empty(len(x) // self.size, x.shape[1])


class PeakOfTensors(TorchDispatchMode):
    """Adds up the tensors that are made within it, for as long as they are referred to."""

    def __init__(self):
        super().__init__()
        self.storages, self.num_bytes = weakref.WeakSet(), 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        if isinstance(result, torch.Tensor) and not operation.is_view and not operation._schema.is_mutable:
            self.storages.add(result.untyped_storage())
            self.num_bytes = max(self.num_bytes, sum(each.nbytes() for each in self.storages))
        return result


@pytest.mark.skipif(torch.cuda.is_available(), reason="there, the next test asks a real engine")
@pytest.mark.parametrize(
    ("tensor", "lanes", "num_tokens"),
    [(8, 1, 1024), (1, 1, 4096), (1, 16, 1024)],
    ids=["the indexer's scores", "latent queries", "the tokens of all lanes"],
)
def test_activations_are_what_the_launchers_of_a_gpus_kernels_ask_for(tmp_path, monkeypatch, tensor, lanes, num_tokens):
    from tokenmill.kernels.gpu.interface import TritonKernels

    monkeypatch.setattr("triton.runtime.interpreter.InterpretedFunction.run", lambda *_, **__: None)
    (tmp_path / "config.json").write_text(json.dumps(DEEPSEEK_V32))
    layout = {"tensor_parallel_size": tensor, "data_parallel_size": lanes, "enable_expert_parallel": lanes > 1}
    config, length = translate(EngineArgs(tmp_path, **layout)).engine, 65536
    spec = read_description(config, describe).spec
    shard = Shard(AbsentRanks(tensor), splits_experts=lanes > 1, lanes=AbsentRanks(lanes))
    loader = _ShapeLoader(None, spec.names, META, torch.bfloat16, None, show_progress=False, shard=shard)
    with META:
        layer = load_layer(TritonKernels(), loader, spec, 1, [torch.empty(length, 64)])
        tokens, ends, blocks = (torch.empty(shape, dtype=torch.int32) for shape in (num_tokens, 1, (1, length)))
        batch = Batch.bare(blocks, ends, ends, slots=tokens, positions=tokens)
        cache = torch.empty(length, 1, 1, 704, dtype=torch.bfloat16)
        with PeakOfTensors() as peak:
            stream = torch.empty(num_tokens, spec.hidden_size, dtype=torch.bfloat16)
            layer.feed_forward(stream, layer.attend(stream, torch.empty_like(stream), cache, batch), batch)
        [footprint] = measure(config, read_blueprint(config, Shard()), torch.bfloat16)
    assert peak_bytes(footprint.blocks, num_tokens, length, itemsize=2) == pytest.approx(peak.num_bytes, rel=0.1)


@pytest.mark.gpu
@pytest.mark.parametrize(("model", "gibibytes", "error"), [(LLAMA_8B, 12, 0.15), (DEEPSEEK_V32, 20, 1)])
def test_the_forecast_for_a_gpu_is_the_engines_cache(tmp_path, model, gibibytes, error):
    (tmp_path / "config.json").write_text(json.dumps(model | {"num_hidden_layers": 2}))
    options = {"load_format": "dummy", "skip_tokenizer_init": True, "max_model_len": 32768}
    options["gpu_memory_utilization"] = gibibytes * GIB / torch.cuda.mem_get_info()[1]
    found = forecast(translate(EngineArgs(tmp_path, **options)).engine, torch.device("cuda", 0))
    engine = LLM(tmp_path, **options).llm_engine
    engine.shutdown()
    assert abs(found.num_slots - engine.frontend.info.capacity.num_slots) * found.token_bytes < error * GIB


@pytest.mark.parametrize("size", [["--kv-cache-memory-bytes", "32G"], ["--num-gpu-blocks-override", "16384"]])
def test_a_given_cache_size_overrides_the_share_of_the_gpu(doctor, pretend_gpu, llama_8b, size):
    pretend_gpu(140, major=9)
    status, out, _ = doctor(llama_8b, "--gpu-memory-utilization", "0.05", *size)
    assert status == 0 and "About 262,144 tokens" in out


@pytest.mark.parametrize(
    ("major", "stored", "flags", "dtype"),
    [(7, "bfloat16", [], "float32"), (8, "float16", [], "bfloat16"), (8, "bfloat16", ["--dtype", "half"], "float16")],
)
def test_gemma_runs_in_float16_only_when_asked(doctor, pretend_gpu, tmp_path, major, stored, flags, dtype):
    pretend_gpu(32, major)
    AutoConfig.for_model("gemma2", architectures=["Gemma2ForCausalLM"], dtype=stored).save_pretrained(tmp_path)
    assert f"not quantized, in {dtype} " in doctor(tmp_path, *flags)[1]


def test_without_a_model_or_a_gpu_it_says_why_triton_is_not_used(doctor, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    status, out, _ = doctor()
    assert status == 0 and f"torch {torch.__version__.partition('+')[0]}" in out and "Fits" not in out
    assert "CUDA_VISIBLE_DEVICES='' hides them all" in out and "PyTorch, on cpu. Triton's kernels" in out


def test_an_old_card_gets_the_engines_reason(doctor, pretend_gpu, llama_8b):
    pretend_gpu(32, major=7)
    status, out, _ = doctor(llama_8b, "--max-model-len", "8K")
    assert status == 0 and "Card, 32.0 GiB, compute capability 7.0" in out and "in float16" in out
    assert "Triton needs compute capability 8.0" in out and out.endswith("Context 8,192 of 8,192 tokens Fits Yes.")


def test_a_context_that_is_too_long_gets_advice_that_works(doctor, pretend_gpu, llama_8b):
    pretend_gpu(24, major=8)
    assert "Yes, with a shorter context." in doctor(llama_8b)[1]
    status, out, err = doctor(llama_8b, "--max-model-len", "64K")
    assert status == 1 and "Fits No." in out and "fewer than max_model_len=65536" in err
    assert re.findall(r"--[\w-]+", out) == [
        "--max-model-len", "--kv-cache-dtype", "--quantization", "--tensor-parallel-size"
    ]  # fmt: skip
    assert out.endswith("given 2 such GPUs")
    for flags in (["--max-model-len", "-1"], ["--kv-cache-dtype", "fp8"], ["--quantization", "fp8"]):
        assert " ".join(flags) + ":" in out and doctor(llama_8b, "--max-model-len", "64K", *flags)[0] == 0


@pytest.mark.parametrize(
    ("gibibytes", "flags", "message", "advice"),
    [
        (16, [], "The weights need 15.0 GiB", "Try --quantization fp8:"),
        (24, ["--gpu-memory-utilization", "0.5"], "gpu_memory_utilization=0.5", "--gpu-memory-utilization 0.92:"),
        (24, ["--kv-cache-memory-bytes", "20G"], "a KV cache of that size", "leaving out --kv-cache-memory-bytes:"),
        (24, ["-tp", "2"], "multiply to 2 GPUs, but torch finds 1", "Fits No."),
        (24, ["-tp", "3"], "cannot split this model", "Kernels"),
    ],
)
def test_what_would_not_start_is_named(doctor, pretend_gpu, llama_8b, gibibytes, flags, message, advice):
    pretend_gpu(gibibytes, major=8)
    status, out, err = doctor(llama_8b, *flags)
    assert status == 1 and message in err and advice in out
