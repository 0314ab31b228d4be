"""A trainer's methods for the workers."""

import os

from safetensors.torch import load_file


class Trainer:
    def describe(self, prefix=""):
        return {"name": f"{prefix}{self.rank}", "device": self.device.type}

    def load_from(self, folder):
        return len(self.model_runner.model.load_weights(load_file(f"{folder}/model.safetensors").items()))

    def ban(self, token):
        model = self.model_runner.model
        compute_logits = model.compute_logits

        def without_token(*args):
            logits = compute_logits(*args)
            logits[..., token] = float("-inf")
            return logits

        model.compute_logits = without_token

    def fail(self):
        raise KeyError("on purpose")

    def die(self):
        os.abort()
