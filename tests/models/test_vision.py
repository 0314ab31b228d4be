"""Each family that takes images, against transformers' model and processor."""

import json

import pytest
import torch
from models.test_families import all_logits
from safetensors.torch import load_file, save_file
from support import greedy, metric, start, tokens_of
from vision_models import FAMILIES, data_url, image_part, noise, save_seeing

from tokenmill import EngineArgs, InvalidRequestError
from tokenmill.worker.images import Images

PICTURES = [noise(56, 40), noise(24, 48, seed=1)]


def start_seeing(seeing, **options):
    settings = {"max_num_batched_tokens": 25, "max_logprobs": -1, "logprobs_mode": "raw_logits", "block_size": 4}
    return start(seeing.folder, skip_tokenizer_init=False, **settings | options)


def prompt_of(text, pictures, **more):
    return {"prompt": text, "multi_modal_data": {"image": pictures}, **more}


def assert_matches(llm, seeing, text, pictures, **options):
    inputs = seeing.inputs(text, pictures, **options)
    tokens, logits = all_logits(llm, prompt_of(text, pictures, mm_processor_kwargs=options))
    torch.testing.assert_close(logits, seeing.logits(inputs, tokens[:-1]), atol=3e-4, rtol=0)
    return inputs["input_ids"][0].tolist(), tokens


@pytest.fixture
def encoded(monkeypatch):
    """The images that steps have encoded."""
    digests, update = [], Images.update

    def watched(images, step):
        digests.extend(image.digest for image in step.new_images)
        update(images, step)

    monkeypatch.setattr(Images, "update", watched)
    return digests


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return save_seeing(tmp_path_factory.mktemp("qwen"), "qwen3-vl")


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.usefixtures("poisoned_blocks")
def test_logits_with_chunks_cut_inside_images(family, tmp_path, encoded):
    seeing = save_seeing(tmp_path, family)
    llm, text = start_seeing(seeing), f"Two:\n{seeing.placeholder} and then{seeing.placeholder}\nWhich is it?"
    token_ids, tokens = assert_matches(llm, seeing, text, PICTURES)
    assert len(encoded) == 2

    # Ids that transformers has expanded already are the same prompt. With other pictures, only its start is cached.
    swapped = [noise(56, 40, seed=2), PICTURES[1]]
    prompts = [{"prompt_token_ids": token_ids, "multi_modal_data": {"image": each}} for each in (PICTURES, swapped)]
    same, other = llm.generate(prompts, greedy(6, logprobs=-1))
    assert (same.prompt_token_ids, same.outputs[0].token_ids) == (token_ids, tokens)
    assert other.num_cached_tokens < 12 < len(token_ids) - 16 < same.num_cached_tokens
    expected = seeing.logits(seeing.inputs(text, swapped), other.outputs[0].token_ids[:-1])[-1]
    last = other.outputs[0].logprobs[-1]
    torch.testing.assert_close(torch.tensor([last[n].logprob for n in range(len(last))]), expected, atol=3e-4, rtol=0)
    assert len(encoded) == 3


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen2.5-vl", {"min_pixels": 64, "max_pixels": 600}),
        ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 16}),
        ("smolvlm", {"do_image_splitting": False}),
    ],
)
@pytest.mark.filterwarnings("ignore:Passing `min_pixels`")
def test_options_of_the_processor(family, options, tmp_path):
    seeing = save_seeing(tmp_path, family)
    llm, text = start_seeing(seeing), f"{seeing.placeholder}?"
    token_ids, _ = assert_matches(llm, seeing, text, PICTURES[:1], **options)
    assert len(token_ids) != len(assert_matches(llm, seeing, text, PICTURES[:1])[0])
    [result] = start_seeing(seeing, mm_processor_kwargs=options).generate(prompt_of(text, PICTURES[0]), greedy(1))
    assert result.prompt_token_ids == token_ids
    with pytest.raises(InvalidRequestError, match="have no 'max_pixel'"):
        llm.generate(prompt_of(text, PICTURES[0], mm_processor_kwargs={"max_pixel": 5}))


def test_a_hit_may_end_inside_a_span_that_attends_both_ways(tmp_path):
    seeing = save_seeing(tmp_path, "gemma3")
    text = f"Here{seeing.placeholder}"
    inputs = seeing.inputs(text, PICTURES[:1])
    llm = start_seeing(seeing, block_size=16)
    first, second = (llm.generate(prompt_of(text, PICTURES[0]), greedy(1, logprobs=-1))[0] for _ in range(2))
    assert (first.num_cached_tokens, second.num_cached_tokens, len(first.prompt_token_ids)) == (0, 16, 25)
    logits = torch.tensor([each.logprob for _, each in sorted(second.outputs[0].logprobs[0].items())])
    torch.testing.assert_close(logits, seeing.logits(inputs)[-1], atol=3e-4, rtol=0)


def test_a_repeated_image_is_neither_decoded_nor_encoded_again(qwen, encoded, monkeypatch):
    from tokenmill.images import decoding

    decoded, decode = [], decoding.decode
    monkeypatch.setattr(decoding, "decode", lambda *given: decoded.append(1) or decode(*given))
    llm, part = start_seeing(qwen), image_part(data_url(PICTURES[0]))
    chats = [[{"role": "user", "content": [question, part]}] for question in ("What?", "Why?", "What?")]
    results = llm.chat(chats, greedy(3, n=2, temperature=1)) + llm.chat(chats[1], greedy(3))
    assert (len(decoded), len(encoded)) == (1, 1)
    assert [result.num_cached_tokens > 40 for result in results] == [False, False, True, True]


def test_many_images_pass_through_little_room(qwen):
    """The worker holds the features of 90 tokens, the host those of no image, and the cache about two prompts."""
    llm = start_seeing(qwen, max_model_len=90, num_gpu_blocks_override=40, mm_processor_cache_gb=0)
    text, pictures = f"{qwen.placeholder}?", [noise(56, 40, seed % 5) for seed in range(12)]
    prompts = [prompt_of(f"{index} {text}", picture) for index, picture in enumerate(pictures)]
    for prompt, tokens in zip(prompts, tokens_of(llm.generate(prompts, greedy(30))), strict=True):
        inputs = qwen.inputs(prompt["prompt"], [prompt["multi_modal_data"]["image"]])
        assert qwen.logits(inputs, tokens[:-1])[-30:].argmax(1).tolist() == tokens
    assert metric(llm, "num_preemptions") > 0


def test_experts_as_qwen3_vl_publishes_them(tmp_path):
    seeing = save_seeing(tmp_path, "qwen3-vl-moe")
    stored = {name: each for name, each in load_file(tmp_path / "model.safetensors").items() if "experts" not in name}
    stored |= {name: each.mT.contiguous() for name, each in seeing.model.state_dict().items() if "experts" in name}
    save_file(stored, tmp_path / "model.safetensors")
    assert_matches(start_seeing(seeing), seeing, seeing.placeholder, PICTURES[:1])


def test_sixteen_bits_and_dummy_weights(qwen):
    text = f"See {qwen.placeholder}"
    tokens, logits = all_logits(start_seeing(qwen, dtype="bfloat16"), prompt_of(text, PICTURES[0]))
    exact = qwen.logits(qwen.inputs(text, PICTURES[:1]), tokens[:-1])
    assert (logits - exact).norm() / exact.norm() < 0.08
    [result] = start_seeing(qwen, load_format="dummy").generate(prompt_of(text, PICTURES[0]), greedy(3))
    assert (result.error, len(result.outputs[0].token_ids)) == (None, 3)


@pytest.mark.parametrize("family", ["qwen2.5-vl", "gemma3"])
def test_on_tritons_kernels(family, tmp_path, monkeypatch):
    kernels = pytest.importorskip("tokenmill.kernels.gpu.interface").TritonKernels
    monkeypatch.setattr("tokenmill.worker.start.choose_kernels", lambda device: kernels())
    seeing = save_seeing(tmp_path, family)
    assert_matches(start_seeing(seeing), seeing, f"A{seeing.placeholder}?", [noise(24, 16)])


def test_the_doctor_counts_the_tower(qwen):
    from tokenmill.cli.doctor import fit
    from tokenmill.settings.translate import translate

    configs = [translate(EngineArgs(qwen.folder, language_model_only=each)).engine for each in (False, True)]
    seeing, blind = (fit.forecast(config, torch.device("cpu")).footprint for config in configs)
    assert seeing.weight_bytes - blind.weight_bytes == sum(each.nbytes for each in qwen.model.model.visual.parameters())
    assert [dict(fit.describe(config))["Takes"] for config in configs] == ["Text and images", "Text"]


def test_an_embedding_of_an_image(qwen):
    text = f"{qwen.placeholder} in a word:"
    [result] = start_seeing(qwen).embed(prompt_of(text, PICTURES[0]))
    state = qwen.model.model(**qwen.inputs(text, PICTURES[:1])).last_hidden_state[0, -1].detach()
    torch.testing.assert_close(result.outputs.data, state / state.norm(), atol=1e-4, rtol=0)


def test_what_cannot_be_seen_is_refused_by_name(qwen, tiny_llm):
    llm, one = start_seeing(qwen, limit_mm_per_prompt={"image": 2, "video": 0}, max_model_len=64), qwen.placeholder
    large = {"min_pixels": 6400, "max_pixels": 9000}
    for prompt, message in [
        (prompt_of(one * 3, PICTURES + PICTURES[:1]), "at most 2, or raise limit_mm_per_prompt"),
        (prompt_of(one, PICTURES), r"1 placeholders for 2 images. Write <\|vision_start\|><\|image_pad\|>"),
        (prompt_of(one * 2, PICTURES[:1] * 2), "maximum context length is 64"),
        (prompt_of(one, PICTURES[0], mm_processor_kwargs=large), "the limit is 64. Scale it down"),
        (prompt_of(one, PICTURES[0], mm_processor_kwargs={"min_pixels": 10**12}), "min_pixels would give"),
        (prompt_of(one, 5), "Image 1 cannot be used: it is a int"),
        (prompt_of(one, "photo.png"), "must start with data:"),
        ({"prompt": one, "multi_modal_data": {"video": torch.zeros(2, 8, 8, 3)}}, "'video' is not supported"),
        ({"prompt": one, "multi_modal_data": {"audio": [(torch.zeros(9), 16000)]}}, "'audio' is not supported"),
    ]:
        with pytest.raises(InvalidRequestError, match=message):
            llm.generate(prompt)
    with pytest.raises(InvalidRequestError, match="cannot be truncated"):
        llm.generate(prompt_of(one, PICTURES[0]), greedy(1, truncate_prompt_tokens=20))
    with pytest.raises(InvalidRequestError, match="Video and audio are not supported"):
        llm.chat([{"role": "user", "content": [{"type": "video_url", "video_url": {"url": "data:,"}}]}])
    with pytest.raises(InvalidRequestError, match="turned off"):
        start_seeing(qwen, language_model_only=True).generate(prompt_of(one, PICTURES[0]))
    with pytest.raises(InvalidRequestError, match="no vision tower"):
        tiny_llm.generate({"prompt_token_ids": [5], "multi_modal_data": {"image": PICTURES[0]}})


def test_a_family_whose_images_do_more_than_replace_placeholders_serves_text(tmp_path, caplog, monkeypatch):
    seeing = save_seeing(tmp_path, "llava")
    body = type(seeing.model.model)
    forward = body.forward

    def with_other_positions(self, input_ids=None, **inputs):
        if inputs.get("pixel_values") is not None:
            inputs["position_ids"] = torch.arange(input_ids.shape[1], device=input_ids.device)[None] // 2
        return forward(self, input_ids=input_ids, **inputs)

    monkeypatch.setattr(body, "forward", with_other_positions)
    llm = start_seeing(seeing)
    assert "serves text only: its images do more than replace" in caplog.text
    assert len(llm.generate("Hello", greedy(2))[0].outputs[0].token_ids) == 2


def test_a_tower_that_does_not_fit_its_config_names_the_way_out(tmp_path):
    seeing = save_seeing(tmp_path, "qwen3-vl")
    config = json.loads((tmp_path / "config.json").read_text())
    config["vision_config"]["intermediate_size"] = 48
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=r"vision tower cannot be used.*language_model_only"):
        start_seeing(seeing)


def test_a_byte_order_mark_in_the_processors_file_is_named(tmp_path):
    seeing = save_seeing(tmp_path, "qwen3-vl")
    path = tmp_path / "preprocessor_config.json"
    path.write_text(path.read_text(), encoding="utf-8-sig")
    with pytest.raises(InvalidRequestError, match=r"preprocessor_config\.json starts with a byte order mark"):
        start_seeing(seeing).generate(prompt_of(seeing.placeholder, PICTURES[0]))
