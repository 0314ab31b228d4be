"""Seeded EAGLE-3 and MTP heads, and a plain PyTorch statement of what each proposes."""

import copy
import json

import torch
from safetensors.torch import load_file, save_file
from support import DEEPSEEK, GLM, GLM_FLASH, HIDDEN_SIZE, SPARSE, TINY, VOCAB_SIZE, save_tiny
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu
from transformers import AutoModelForCausalLM

TAPS = [2, 3, 4]  # of seven layers, by default


def norm(x, weight):
    return rms_norm(x, weight.shape, weight, 1e-6)


class Eagle3:
    def __init__(self, folder, target, is_nested=False):
        """`is_nested` is the layout of the speculators library, with embeddings and another residual."""
        torch.manual_seed(1)
        self.target, self.is_nested, size = target, is_nested, HIDDEN_SIZE
        shapes = {"q_proj": (64, 2 * size), "k_proj": (32, 2 * size), "v_proj": (32, 2 * size), "o_proj": (size, 64)}
        shapes = {f"midlayer.self_attn.{name}": shape for name, shape in shapes.items()}
        shapes |= {"midlayer.mlp.gate_proj": (96, size), "midlayer.mlp.up_proj": (96, size)}
        shapes |= {"midlayer.mlp.down_proj": (size, 96), "fc": (size, 3 * size), "lm_head": (100, size)}
        shapes |= {"embed_tokens": (VOCAB_SIZE, size)} if is_nested else {}
        self.weights = {name: torch.randn(shape) * 0.15 for name, shape in shapes.items()}
        self.weights["fc"] *= 0.05
        for name in ("norm", "midlayer.input_layernorm", "midlayer.hidden_norm", "midlayer.post_attention_layernorm"):
            self.weights[name] = torch.rand(size) + 0.5
        self.ids = torch.cat([torch.arange(3, 23), 23 + torch.randperm(VOCAB_SIZE - 23)[:80].sort().values])

        layer = TINY | {"num_hidden_layers": 1, "model_type": "llama"}
        config = {"transformer_layer_config": layer, "norm_before_residual": True} if is_nested else layer
        prefix = "layers.0" if is_nested else "midlayer"
        tensors = {f"{name.replace('midlayer', prefix)}.weight": weight for name, weight in self.weights.items()}
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(config | {"draft_vocab_size": 100}))
        save_file(
            tensors | {"d2t": self.ids - torch.arange(100), "t2d": torch.ones(VOCAB_SIZE).bool()},
            folder / "model.safetensors",
        )

    @torch.no_grad()
    def propose(self, token_ids, count):
        w, token_ids = self.weights, list(token_ids)
        inputs = self.target(torch.tensor([token_ids[:-1]]), output_hidden_states=True).hidden_states
        states = linear(torch.cat([inputs[layer][0] for layer in TAPS], dim=1), w["fc"])
        for _ in range(count):
            embeds = w.get("embed_tokens", self.target.get_input_embeddings().weight)[token_ids[1:]]
            state = self._layer(embeds, states)[-1]
            token_ids.append(self.ids[linear(norm(state, w["norm"]), w["lm_head"]).argmax()].item())
            states = torch.cat([states, state[None]])
        return token_ids[-count:]

    def _layer(self, embeds, states):
        w = {name.rpartition(".")[2]: weight for name, weight in self.weights.items()}
        x = torch.cat([norm(embeds, w["input_layernorm"]), norm(states, w["hidden_norm"])], dim=1)
        q, k, v = (linear(x, w[f"{part}_proj"]).view(len(x), -1, 16).transpose(0, 1) for part in "qkv")
        turn = torch.polar(torch.tensor(1.0), torch.arange(len(x))[:, None] / 10000 ** (torch.arange(8) / 8))
        q, k = (torch.cat([z.real, z.imag], -1) for z in (torch.complex(*part.chunk(2, -1)) * turn for part in (q, k)))
        mixed = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(0, 1).flatten(1)
        residual = (x[:, HIDDEN_SIZE:] if self.is_nested else states) + linear(mixed, w["o_proj"])
        x = norm(residual, w["post_attention_layernorm"])
        return residual + linear(silu(linear(x, w["gate_proj"])) * linear(x, w["up_proj"]), w["down_proj"])


class Mtp:
    def __init__(self, folder, model_type="deepseek_v3", vocabulary="own", **changes):
        """Save a DeepSeek or GLM of two layers, whose MTP layer is what transformers made as a third.

        Its embeddings and output layer are its "own", or are the target's and either "copied" or "absent".
        """
        families = {"deepseek_v3": DEEPSEEK, "glm4_moe": GLM, "glm4_moe_lite": GLM_FLASH, "glm_moe_dsa": SPARSE}
        settings = families[model_type] | changes
        self.layer = save_tiny(folder, model_type, **settings, num_hidden_layers=3).model.model.layers[2]
        tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
        w = self.weights = {name: torch.rand(HIDDEN_SIZE) + 0.5 for name in ("enorm", "hnorm", "shared_head.norm")}
        w["eh_proj"] = torch.randn(HIDDEN_SIZE, 2 * HIDDEN_SIZE) * 0.1
        w |= {name: torch.randn_like(tensors["lm_head.weight"]) * 0.2 for name in ("embed_tokens", "shared_head.head")}
        targets = {"embed_tokens": tensors["model.embed_tokens.weight"], "shared_head.head": tensors["lm_head.weight"]}
        if vocabulary != "own":
            w |= targets
        names = w.keys() - targets.keys() if vocabulary == "absent" else w
        stored = {f"model.layers.2.{name}.weight": w[name].clone() for name in names}
        save_file(tensors | stored, folder / "model.safetensors")
        config = json.loads((folder / "config.json").read_text())
        config.pop("layer_types", None), config.pop("mlp_layer_types", None), config.pop("num_mtp_layers", None)
        (folder / "config.json").write_text(
            json.dumps(config | {"num_hidden_layers": 2, "num_nextn_predict_layers": 1})
        )
        self.target = copy.deepcopy(AutoModelForCausalLM.from_pretrained(folder))

    @torch.no_grad()
    def propose(self, token_ids, count):
        w, token_ids = self.weights, list(token_ids)
        states = self.target.model(torch.tensor([token_ids[:-1]])).last_hidden_state[0]
        for _ in range(count):
            embeds = w["embed_tokens"][token_ids[1:]]
            embeds[0] = 0
            x = linear(torch.cat([norm(embeds, w["enorm"]), norm(states, w["hnorm"])], dim=1), w["eh_proj"])[None]
            rope = self.target.model.rotary_emb(x, torch.arange(len(embeds))[None])
            mask = torch.full((len(embeds), len(embeds)), -torch.inf).triu(1)[None, None]
            state = norm(self.layer(x, attention_mask=mask, position_embeddings=rope)[0, -1], w["shared_head.norm"])
            token_ids.append(linear(state, w["shared_head.head"]).argmax().item())
            states = torch.cat([states, state[None]])
        return token_ids[-count:]


class QwenMtp:
    def __init__(self, folder, model_type, **changes):
        """Save a hybrid model with an MTP head, whose layer and norms transformers made for another model."""
        one_layer = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
        self.body = save_tiny(folder, model_type, **changes | one_layer).model.model
        tensors = load_file(folder / "model.safetensors")
        head = {
            name.replace("model.", "mtp."): tensor.clone()
            for name, tensor in tensors.items()
            if name.startswith(("model.layers.", "model.norm."))
        }
        self.target = save_tiny(folder, model_type, **changes).model
        self.norms = {name: copy.deepcopy(self.body.norm) for name in ("embedding", "hidden")}
        for name, module in self.norms.items():
            head[f"mtp.pre_fc_norm_{name}.weight"] = module.weight.data.normal_(0, 0.3)
        self.merge = head["mtp.fc.weight"] = torch.randn(HIDDEN_SIZE, 2 * HIDDEN_SIZE) * 0.1
        tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
        save_file(tensors | head, folder / "model.safetensors")

    @torch.no_grad()
    def logits(self, token_ids, count):
        """Return those from which each of the last `count` tokens was drafted."""
        states = self.target.model(torch.tensor([token_ids[: -count - 1]])).last_hidden_state[0]
        for _ in range(count):
            embeds = self.target.model.embed_tokens(torch.tensor(token_ids[1 : len(states) + 1]))
            x = linear(torch.cat([self.norms["embedding"](embeds), self.norms["hidden"](states)], dim=1), self.merge)
            states = torch.cat([states, self.body(inputs_embeds=x[None]).last_hidden_state[0, -1:]])
        return self.target.lm_head(states[-count:])
