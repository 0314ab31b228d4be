"""How each family of models sets its reasoning apart from its answer."""

from dataclasses import replace

from tokenmill.text.formats.harmony import Harmony
from tokenmill.text.formats.reasoning import GEMMA_THOUGHT, THINK, ReasoningTags

ReplyFormat = ReasoningTags | Harmony

HARMONY = Harmony()
MISTRAL_THINK = ReasoningTags("[THINK]", "[/THINK]")
_COHERE = ReasoningTags(
    "<|START_THINKING|>",
    "<|END_THINKING|>",
    answer_markers=("<|START_RESPONSE|>", "<|END_RESPONSE|>", "<|START_TEXT|>", "<|END_TEXT|>"),
)
_GRANITE = ReasoningTags(
    "Here is my thought process:",
    "Here is my response:",
    other_starts=("Here's my thought process:",),
    other_ends=("Here's my response:",),
)
# The chat template opens the first pair for high effort, and the others for medium and low.
K2_HORIZON_THINK = ReasoningTags(
    "<ifm|think>",
    "</ifm|think>",
    other_pairs=(("<ifm|think_fast>", "</ifm|think_fast>"), ("<ifm|think_faster>", "</ifm|think_faster>")),
)
# In vLLM, these differ in how a reply starts. Here the prompt shows that.
_THINK_NAMES = """
    deepseek_r1 qwen3 deepseek_v3 deepseek_v4 deepseek_v41 glm45 glm47 granite_thinking_parser holo2 hy_v3 hy_v4 kimi_k2
    ling3 mimo minimax_m2 nemotron_v3 olmo3 poolside_v1 ripple step3 step3p5 step5 zaya
"""
# The keys are vLLM's names for --reasoning-parser.
REPLY_FORMATS: dict[str, ReplyFormat] = {
    **dict.fromkeys(_THINK_NAMES.split(), THINK),
    "ernie45": replace(THINK, answer_markers=("<response>", "\n</response>", "</response>")),
    "hunyuan_a13b": replace(THINK, answer_markers=("<answer>", "\n</answer>", "</answer>")),
    "mistral": MISTRAL_THINK,
    "seed_oss": ReasoningTags("<seed:think>", "</seed:think>"),
    "minimax_m3": ReasoningTags("<mm:think>", "</mm:think>"),
    "plamo3": ReasoningTags("<|plamo:begin_think:plamo|>", "<|plamo:end_think:plamo|>"),
    **dict.fromkeys(("cohere_command3", "cohere_command4"), _COHERE),
    "granite": _GRANITE,
    "k2_horizon": K2_HORIZON_THINK,
    "gemma4": GEMMA_THOUGHT,
    "openai_gptoss": HARMONY,
}
