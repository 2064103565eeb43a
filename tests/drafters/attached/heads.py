"""Toy EAGLE-3 checkpoints, and the head's arithmetic in plain tensor operations.

Nothing here comes from the package, so that it can judge the package.
"""

import json

import torch
from safetensors.torch import save_file
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu

from tests.toys import VOCAB

LAYERS, SIZE, HEADS, KV_HEADS, INNER = 7, 32, 4, 2, 48  # the fewest layers with three usual taps
WIDTH, THETA, EPSILON = SIZE // HEADS, 500.0, 1e-5
IDS = torch.tensor([i for i in range(VOCAB) if i % 5 != 3])  # the reduced vocabulary
TAPS = "eagle_aux_hidden_state_layer_ids"

# Each layout, with the options that the plain head needs to match it.
STYLES = {
    "authors": {},
    "speculators": {"norm_before_residual": True, "norm_before_fc": True, TAPS: [1, 3, 5, 6]},
    "eagle-3.1": {"fc_norm": True, "norm_output": True, "qwen3": True, "window": 9},
    "two layers": {"depth": 2, "biases": True, TAPS: [0, LAYERS]},
    "final state": {"eagle_config": {"use_aux_hidden_state": False}},
}
_ORACLE_OPTIONS = ("qwen3", "window", "depth", "biases")  # no keys of a config


class Head:
    def __init__(self, target, style="authors", taps=None, seed=0):
        self.target, self.style = target, style
        self.options = STYLES[style] | ({TAPS: taps} if taps else {})
        self.taps = [] if style == "final state" else self.options.get(TAPS, [2, 3, 4])
        self.depth, self.ids = self.options.get("depth", 1), IDS
        joined = len(self.taps) * SIZE
        layer = {
            "self_attn.q_proj": (SIZE, 2 * SIZE),
            "self_attn.k_proj": (KV_HEADS * WIDTH, 2 * SIZE),
            "self_attn.v_proj": (KV_HEADS * WIDTH, 2 * SIZE),
            "self_attn.o_proj": (SIZE, SIZE),
            "mlp.gate_proj": (INNER, SIZE),
            "mlp.up_proj": (INNER, SIZE),
            "mlp.down_proj": (SIZE, INNER),
        }
        for name in ("hidden_norm", "input_layernorm", "post_attention_layernorm"):
            layer[name] = (SIZE,)
        if self.options.get("qwen3"):
            layer |= {"self_attn.q_norm": (WIDTH,), "self_attn.k_norm": (WIDTH,)}
        shapes = {f"layers.0.{name}": shape for name, shape in layer.items()}
        for index in range(1, self.depth):
            stock = {n: (s[0], SIZE) if "self_attn" in n else s for n, s in layer.items()}
            shapes |= {f"layers.{index}.{n}": s for n, s in stock.items() if n != "hidden_norm"}
        shapes |= {"fc": (SIZE, joined)} if self.taps else {}
        shapes |= {"norm": (SIZE,), "lm_head": (len(IDS), SIZE)}
        if self.options.get("norm_before_fc"):
            shapes["input_norm"] = (joined,)
        if self.options.get("fc_norm"):
            shapes |= {f"fc_norm.{i}": (SIZE,) for i in range(len(self.taps))}
        if style != "authors":  # theirs take the target's
            shapes["embed_tokens"] = (VOCAB, SIZE)
        generator = torch.Generator().manual_seed(seed)
        self.weights = {
            name: (len(shape) == 1) + torch.randn(shape, generator=generator) / shape[-1] ** 0.5
            for name, shape in shapes.items()
        }
        self.biases = {
            name: 0.3 * torch.randn(shape[0], generator=generator)
            for name, shape in shapes.items()
            if self.options.get("biases") and ("self_attn" in name or name == "fc")
        }

    def save(self, folder, **changes):
        folder.mkdir(parents=True, exist_ok=True)
        layer = {
            "model_type": "qwen3" if self.options.get("qwen3") else "llama",
            "hidden_size": SIZE,
            "intermediate_size": INNER,
            "num_hidden_layers": self.depth,
            "num_attention_heads": HEADS,
            "num_key_value_heads": KV_HEADS,
            "head_dim": WIDTH,
            "max_position_embeddings": 16,
            "rms_norm_eps": EPSILON,
            "rope_theta": THETA,
            "vocab_size": VOCAB,
        }
        if window := self.options.get("window"):
            layer |= {"sliding_window": window, "use_sliding_window": True}
            layer["layer_types"] = ["sliding_attention"]
        weights = {f"{name}.weight": weight.detach() for name, weight in self.weights.items()}
        weights |= {f"{name}.bias": bias for name, bias in self.biases.items()}
        weights |= {
            "d2t": self.ids - torch.arange(len(self.ids)),
            "t2d": torch.isin(torch.arange(VOCAB), self.ids),
        }
        if self.style == "authors":
            config = {"architectures": ["LlamaForCausalLM"], **layer}
            weights = {name.replace("layers.0.", "midlayer."): w for name, w in weights.items()}
            torch.save(weights, folder / "pytorch_model.bin")
        else:
            config = {k: v for k, v in self.options.items() if k not in _ORACLE_OPTIONS}
            config |= {"speculators_model_type": "eagle3", "transformer_layer_config": layer}
            save_file(weights, folder / "model.safetensors")
        config |= {"draft_vocab_size": len(self.ids), **changes}
        (folder / "config.json").write_text(json.dumps(config))
        return str(folder)

    def _norm(self, name, x):
        return rms_norm(x, x.shape[-1:], self.weights.get(name), EPSILON)

    def _linear(self, name, x):
        return linear(x, self.weights[name], self.biases.get(name))

    def tapped(self, tokens):
        """`hidden_states` has each layer's input, and ends with the state after the final norm."""
        if LAYERS not in self.taps:
            states = self.target(tokens, output_hidden_states=True).hidden_states
            return [states[index] for index in self.taps or [-1]]
        last = []
        with self.target.model.norm.register_forward_pre_hook(lambda _, x: last.extend(x)):
            states = self.target(tokens, output_hidden_states=True).hidden_states
        return [[*states[:-1], *last][index] for index in self.taps]

    def fuse(self, taps):
        if not self.taps:
            return taps[0]
        if self.options.get("fc_norm"):
            taps = [self._norm(f"fc_norm.{i}", tap) for i, tap in enumerate(taps)]
        joined = torch.cat(taps, -1)
        if self.options.get("norm_before_fc"):
            joined = self._norm("input_norm", joined)
        return self._linear("fc", joined)

    def __call__(self, features, tokens):
        """As in the authors' code: position j holds feature j and token j + 1. Gives the logits
        over the target's vocabulary, and the features that a further position would take."""
        table = self.weights.get("embed_tokens", self.target.get_input_embeddings().weight)
        normed = self._norm("layers.0.hidden_norm", features)
        both = torch.cat([self._norm("layers.0.input_layernorm", table[tokens]), normed], -1)
        residual = normed if self.options.get("norm_before_residual") else features
        x = self._layer("layers.0", residual, both)
        for name in (f"layers.{index}" for index in range(1, self.depth)):
            x = self._layer(name, x, self._norm(f"{name}.input_layernorm", x))
        final = self._norm("norm", x)
        logits = torch.full((*tokens.shape, VOCAB), -torch.inf)
        logits[..., self.ids] = self._linear("lm_head", final)
        return logits, final if self.options.get("norm_output") else x

    def _layer(self, name, residual, x):
        attention, steps = f"{name}.self_attn", torch.arange(x.shape[1])
        q, k, v = (
            self._linear(f"{attention}.{part}_proj", x).unflatten(-1, (-1, WIDTH)).transpose(1, 2)
            for part in "qkv"
        )
        if self.options.get("qwen3"):
            q, k = self._norm(f"{attention}.q_norm", q), self._norm(f"{attention}.k_norm", k)
        turns = torch.exp(1j * steps[:, None] * THETA ** -(torch.arange(0, WIDTH, 2) / WIDTH))
        q, k = (
            torch.view_as_real(torch.complex(*t.chunk(2, -1)) * turns).flatten(3) for t in (q, k)
        )
        back = steps[:, None] - steps
        mask = (back >= 0) & (back < self.options.get("window", len(steps)))
        attended = scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
        x = residual + self._linear(f"{attention}.o_proj", attended.transpose(1, 2).flatten(2))
        y = self._norm(f"{name}.post_attention_layernorm", x)
        gate, up = (self._linear(f"{name}.mlp.{part}_proj", y) for part in ("gate", "up"))
        return x + self._linear(f"{name}.mlp.down_proj", silu(gate) * up)

    def logits(self, known, drafts):
        """For each draft token, what it was drawn from. Each is a pass over the whole sequence."""
        tokens = torch.tensor([known + drafts])
        features, rows = self.fuse(self.tapped(tokens[:, : len(known) - 1])), []
        for end in range(len(known), len(known) + len(drafts)):
            logits, made = self(features, tokens[:, 1:end])
            features = torch.cat([features, made[:, -1:]], 1)
            rows.append(logits[0, -1])
        return torch.stack(rows)


class Exit:
    """The same for an early exit."""

    def __init__(self, target, layers):
        self.target, self.layers = target, layers

    def __call__(self, tokens):
        state = self.target(tokens, output_hidden_states=True).hidden_states[self.layers]
        body = self.target.base_model
        norm = next(
            getattr(body, n) for n in ("norm", "ln_f", "final_layer_norm") if hasattr(body, n)
        )
        logits = self.target.get_output_embeddings()(norm(state))
        cap = getattr(self.target.config, "final_logit_softcapping", None)
        return cap * (logits / cap).tanh() if cap else logits

    def logits(self, known, drafts):
        return self(torch.tensor([known + drafts[:-1]]))[0, len(known) - 1 :]
