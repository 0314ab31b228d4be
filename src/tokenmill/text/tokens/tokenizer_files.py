"""Loads a folder's tokenizer through transformers, and catches the ways in which that misreads it."""

from pathlib import Path
from typing import Any

from tokenmill.core.errors import ConfigError
from tokenmill.core.model_files import encoding_advice, read_json
from tokenmill.text.tokens import kimi_tokenizer

_FILE_PATTERNS = ("tokenizer*", "vocab.*", "tekken.json", "*.model")
_USUAL_ADVICE = "Name another with tokenizer=, or pass skip_tokenizer_init=True and use token ids."
# Even an uncased or normalising tokenizer gives this back, so a sound one is seldom read twice.
_PROBE = "the mill is by the river"


def check_present(folder: Path) -> None:
    files = [file for pattern in _FILE_PATTERNS for file in folder.glob(pattern)]
    if not files:
        raise ConfigError(f"{folder} has no tokenizer files. {_USUAL_ADVICE}")


def load(folder: Path, trust_remote_code: bool) -> Any:
    hf = _load_tokenizer(folder, trust_remote_code)
    if not hf.chat_template and (path := folder / "chat_template.json").exists():  # where older processors keep it
        hf.chat_template = read_json(path).get("chat_template")
    return hf


def _load_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    if kimi_tokenizer.is_kimis(folder):
        return kimi_tokenizer.load(folder, trust_remote_code)
    hf = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    if _lost_sentencepiece_rules(hf):
        hf = PreTrainedTokenizerFast.from_pretrained(folder)  # the plain class reads the whole file
    if _lost_sentencepiece_rules(hf):
        raise ValueError("this release of transformers misreads its SentencePiece file. Upgrade transformers.")
    # A named class imposes its own rules on the vocabulary of tokenizer.json, and some checkpoints name the wrong one.
    if _garbles_text(hf) and (folder / "tokenizer.json").exists():
        plain = PreTrainedTokenizerFast.from_pretrained(folder)
        if not _garbles_text(plain):  # otherwise, the loss is the file's design
            return plain
    return hf


def advice(folder: Path) -> str:
    """Return what to do about a tokenizer that did not load."""
    return encoding_advice(folder) or _USUAL_ADVICE


def _garbles_text(hf: Any) -> bool:
    """Tell whether a few plain words fail to survive encoding and decoding."""
    backend = getattr(hf, "backend_tokenizer", None)
    if backend is None:
        return False
    try:
        encoding = backend.encode(_PROBE, add_special_tokens=False)
    except Exception:  # what tokenizers raises for an unknown word, if there is no token for those
        return True
    return backend.decode(encoding.ids).strip() != _PROBE


def _lost_sentencepiece_rules(hf: Any) -> bool:
    """Tell whether a tokenizer has a SentencePiece file's pieces, but not its rules for spaces and bytes.

    Classes written for transformers 4, like InternLM2's, leave those to a converter that transformers 5 never calls.
    They load without complaint, and then drop every space.
    """
    backend = getattr(hf, "backend_tokenizer", None)
    if backend is None or not str(getattr(hf, "vocab_file", "")).endswith(".model"):
        return False
    return backend.normalizer is None and backend.pre_tokenizer is None and backend.decoder is None
