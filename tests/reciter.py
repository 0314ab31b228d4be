"""A model that recites scripts. It is a GPT-2 whose position embeddings name the next token, so it ignores its prompt.

The prompt's length picks the script. Its tokens are bytes and a few markers.
A script may hold APART, which keeps the text on its two sides from being one token.
"""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

BOS, EOS, PAD = "<|bos|>", "<|end|>", "<|pad|>"
APART = "\0"
FIRST_START = 64
CONTEXT = 2048


def byte_tokenizer(markers=(), special_markers=(), eos=EOS):
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate([BOS, eos, PAD, *letters])}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(single=f"{BOS} $A", special_tokens=[(BOS, 0)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=BOS, eos_token=eos, pad_token=PAD)
    tokenizer.add_tokens(list(markers))
    tokenizer.add_tokens(list(special_markers), special_tokens=True)
    return tokenizer


def encode_apart(tokenizer, text):
    return [token for piece in text.split(APART) for token in tokenizer.encode(piece, add_special_tokens=False)]


class Reciter:
    def __init__(self, scripts, tokenizer):
        self.tokenizer = tokenizer
        self._tokens = {script: encode_apart(tokenizer, script + tokenizer.eos_token) for script in scripts}
        self._starts = {}
        position = FIRST_START
        for script, tokens in self._tokens.items():
            self._starts[script] = position
            position += len(tokens)
        assert position < CONTEXT - 256

    def start_of(self, script):
        """Return the length of the prompts after which the model recites this script."""
        return self._starts[script]

    def num_tokens(self, script):
        return len(self._tokens[script])

    def save(self, folder):
        size = len(self.tokenizer)
        width = 288
        shape = {"n_embd": width, "n_layer": 1, "n_head": 9, "n_inner": 16, "n_positions": CONTEXT}
        config = GPT2Config(vocab_size=size, bos_token_id=0, eos_token_id=1, **shape)
        model = GPT2LMHeadModel(config)
        body = model.transformer
        with torch.no_grad():
            for weight in model.parameters():
                weight.zero_()
            body.ln_f.weight.fill_(3)
            body.wte.weight.copy_(torch.eye(width)[:size])
            body.wpe.weight[:, 1] = 1000  # outside the scripts, it ends at once
            for script, tokens in self._tokens.items():
                first = self._starts[script] - 1
                body.wpe.weight[first : first + len(tokens)] = 1000 * torch.eye(width)[tokens]
            # Where a grammar forbids the script, it takes the shortest way to an end.
            for preference, text in enumerate(["t", ":", "{", '"', "}", "]", self.tokenizer.eos_token], start=1):
                body.ln_f.bias[self.tokenizer.encode(text, add_special_tokens=False)] = preference
        model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        return folder
