"""Gives a case's model a tower, and works out with transformers what its pictures do to a prompt."""

import json

import torch
from safetensors.torch import load_file, save_file
from vision_models import IMAGE, new_model, new_processor, noise

NUM_TOKENS = 6  # of a picture, in two rows


class Tower:
    def __init__(self, folder, family):
        self.is_gemma = family == "gemma4_text"
        self._whole = new_model("gemma4" if self.is_gemma else "qwen3.5").model
        self._processor = new_processor(self._whole.config.model_type)[0].image_processor
        self._processor.do_resize = False
        self._processor.save_pretrained(folder)
        own = {f"model.{name}": each for name, each in self._whole.state_dict().items() if "language_model" not in name}
        save_file(load_file(folder / "model.safetensors") | own, folder / "model.safetensors")

        text = json.loads((folder / "config.json").read_text())
        name = text.pop("architectures")[0].replace("CausalLM", "ConditionalGeneration")
        config = json.loads(self._whole.config.to_json_string()) | {"architectures": [name], "text_config": text}
        config |= {key: text[key] for key in text.keys() & {"quantization_config", "tie_word_embeddings"}}
        if self.is_gemma:
            text["use_bidirectional_attention"] = "vision"
            config["vision_soft_tokens_per_image"] = NUM_TOKENS
        else:
            config["model_type"] = family.removesuffix("_text")
        (folder / "config.json").write_text(json.dumps(config))

    def picture(self, seed):
        return noise(36, 24, seed) if self.is_gemma else noise(24, 16, seed)

    def apply(self, embeds, is_image, seeds, config):
        """Write the features into `embeds`, [batch, length, hidden_size], and return the model's other inputs."""
        inputs = self._processor([self.picture(seed) for seed in seeds], return_tensors="pt")
        inputs.pop("num_soft_tokens_per_image", None)
        embeds[:, is_image] = torch.cat(self._whole.get_image_features(**inputs).pooler_output)
        if not self.is_gemma:
            kinds = is_image[None].long()
            positions, _ = self._whole.get_rope_index(kinds * IMAGE, kinds, inputs["image_grid_thw"])
            return {"position_ids": positions.expand(-1, len(embeds), -1)}
        distances = torch.arange(len(is_image))[:, None] - torch.arange(len(is_image))
        num_texts_before = (~is_image).cumsum(0)
        are_together = is_image[:, None] & is_image & (num_texts_before[:, None] == num_texts_before)
        visible = {
            "full_attention": distances >= 0,
            "sliding_attention": ((distances >= 0) | are_together) & (distances < config.sliding_window),
        }
        return {
            "attention_mask": {kind: torch.where(each, 0, -torch.inf)[None, None] for kind, each in visible.items()}
        }
