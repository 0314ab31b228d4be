"""What a job should give, from transformers and peft. All that it takes from tokenmill is the noise of a seed."""

import contextlib
import re
from dataclasses import dataclass

import numpy as np
import torch
from matrix.checkpoints import Checkpoint
from matrix.jobs import process_logits
from support import VOCAB_SIZE
from transformers import DynamicCache
from vision_models import IMAGE

from tokenmill.kernels.twins.sampling import _gumbel_noise


class _Fp8Cache(DynamicCache):
    def update(self, keys, values, layer, *_, **__):
        return super().update(_rounded(keys), _rounded(values), layer)

    def update_compressed_states(self, index_keys, *rest):
        return super().update_compressed_states(_rounded(index_keys), *rest)


def _rounded(x):
    return x.to(torch.float8_e4m3fn).float()


@dataclass
class Reference:
    checkpoint: Checkpoint
    has_fp8_cache: bool

    def error(self, job, result, seeds):
        """Return how far a result is from right, in logits: in any figure it reports, or any token it chose.

        The model reads the result's own tokens, so a near tie costs only its margin.
        """
        if "pooling" in job.options:
            _, out = self._run(job, [[]], output_hidden_states=True)
            return float((out.hidden_states[-1][0, -1] - result).abs().max())
        params, outputs, errors = job.params, [each.token_ids for each in result.outputs], [0.0]
        length, all_logits = self._logits(job, outputs)
        for output, logits, seed in zip(result.outputs, all_logits, seeds, strict=False):
            tokens = output.token_ids
            rows, places = logits[length - 1 :][: len(tokens)], range(len(tokens))
            scores = torch.stack([_edit(job, rows[place], tokens[:place]) for place in places])
            if params.use_beam_search:
                errors.append(abs(scores.log_softmax(1)[places, tokens].sum() - output.cumulative_logprob))
            else:
                if params.temperature:
                    scores += params.temperature * _noise(seed, range(length, length + len(tokens)))
                errors.append((scores.amax(1) - scores[places, tokens]).max())
            if params.logprobs:
                errors += _logprob_errors(rows, output.logprobs, tokens, params.logprobs)
        if params.prompt_logprobs:
            tokens = [None] * (length - len(job.ids)) + job.known_ids  # an embedding has no probability
            shown = result.prompt_logprobs[1:], tokens[1:], params.prompt_logprobs
            errors += _logprob_errors(all_logits[0, : length - 1], *shown)
        return float(torch.tensor(errors).max())

    def search(self, job):
        """Return the best beams, which are all equally long, and the least margin by which one was preferred."""
        params, beams, totals, margin = job.params, [[]], torch.zeros(1), torch.inf
        length, _ = job.ending
        for _ in range(length):
            rows = self._logits(job, beams)[1][:, -1]
            gains = torch.stack([_edit(job, row, beam) for row, beam in zip(rows, beams, strict=True)]).log_softmax(1)
            best, picks = (totals[:, None] + gains).flatten().topk(params.best_of + 1)
            totals, margin = best[:-1], min(margin, float(best[-2] - best[-1]))
            beams = [[*beams[pick // VOCAB_SIZE], pick % VOCAB_SIZE] for pick in picks[:-1].tolist()]
        return beams[: params.n], min(margin, float(-totals.diff().max()))

    def routes(self, job, output):
        """Return the sorted experts of each position that the engine reports, by layer."""
        chosen = {}
        with contextlib.ExitStack() as hooks:
            for name, module in self._model(job).named_modules():
                if match := re.search(r"layers\.(\d+)\.(\w+\.)?experts$", name):

                    def note(_, inputs, layer=int(match[1])):
                        chosen[layer] = inputs[1][job.first_route :].sort().values.numpy()

                    hooks.enter_context(module.register_forward_pre_hook(note))
            self._run(job, [output[:-1]])
        return chosen

    def _model(self, job):
        return self.checkpoint.loras[job.lora] if "LoRA" in job.options else self.checkpoint.model

    def _logits(self, job, outputs):
        """Return the prompt's length, and [len(outputs), length + output length, vocab_size]."""
        length, out = self._run(job, outputs)
        return length, out.logits

    @torch.no_grad()
    def _run(self, job, outputs, **options):
        model = self._model(job)
        embed = model.get_input_embeddings()
        prompt = embed(torch.tensor(job.ids))
        if job.embeds is not None:
            prompt = torch.where(torch.tensor([[bool(each)] for each in job.known_ids]), prompt, job.embeds)
        before = [0] * len(self.checkpoint.soft_prompt) * ("prompt adapter" in job.options)
        if "prompt adapter" in job.options:
            prompt = torch.cat([self.checkpoint.soft_prompt, prompt])
        embeds = torch.stack([torch.cat([prompt, embed(torch.tensor(each, dtype=torch.long))]) for each in outputs])
        cache = _Fp8Cache(config=model.config) if self.has_fp8_cache else None
        token_ids = torch.tensor([before + [each or 0 for each in job.known_ids] + list(each) for each in outputs])
        if "images" in job.options:
            is_image = (token_ids[0] == IMAGE) & (torch.arange(embeds.shape[1]) < len(prompt))
            options |= self.checkpoint.tower.apply(embeds, is_image, job.picture_seeds, model.config)
            token_ids[:, is_image] = 0
        if getattr(model.config, "hidden_size_per_layer_input", 0):  # what is no token's embedding counts as padding
            options["per_layer_inputs"] = model.model.get_per_layer_inputs(token_ids, None)
        return len(prompt), model(inputs_embeds=embeds, past_key_values=cache, **options)


def _edit(job, logits, output):
    """Return the logits after `output`, under the job's penalties and masks."""
    logits, allowed = logits.clone(), job.allowed_after(output)
    if "logits processor" in job.options:
        logits = process_logits(output, logits)
    if "penalties" in job.options:
        params = job.params
        seen = list({*output, *filter(None, job.known_ids)})
        logits[seen] *= torch.where(logits[seen] > 0, 1 / params.repetition_penalty, params.repetition_penalty)
        for token in set(output):
            logits[token] -= params.presence_penalty + params.frequency_penalty * output.count(token)
    return logits + torch.full_like(logits, -torch.inf).index_fill_(0, torch.tensor(allowed), 0)


def _noise(seed, positions):
    halves = torch.from_numpy(np.array([[seed]], np.uint64).view(np.int32))
    return _gumbel_noise(halves, torch.tensor(positions, dtype=torch.int32), VOCAB_SIZE)


def _logprob_errors(logits, places, tokens, num_top):
    errors = []
    for row, place, token in zip(logits.log_softmax(1), places, tokens, strict=True):
        assert token is None or token in place
        got = torch.tensor([each.logprob for each in place.values()])
        errors += [(got - row[list(place)]).abs().max(), (got.topk(num_top)[0] - row.topk(num_top)[0]).abs().max()]
    return errors
