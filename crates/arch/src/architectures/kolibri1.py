"""Kolibri-1 for mlx-lm releases that lack it. Load the build with --trust-remote-code."""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx_lm.models.base import BaseModelArgs, create_attention_mask, scaled_dot_product_attention
from mlx_lm.models.cache import KVCache, RotatingKVCache
from mlx_lm.models.rope_utils import initialize_rope
from mlx_lm.models.switch_layers import SwitchGLU


@dataclass
class ModelArgs(BaseModelArgs):
    model_type: str
    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    num_experts: int
    num_experts_per_tok: int
    moe_intermediate_size: int
    shared_expert_intermediate_size: int
    rms_norm_eps: float
    rope_theta: float
    layer_types: list[str]
    attention_bias: bool
    tie_word_embeddings: bool
    head_dim: int | None = None
    sliding_window: int | None = None
    norm_topk_prob: bool = False
    rope_scaling: dict[str, Any] | None = None
    max_position_embeddings: int | None = None


class Attention(nn.Module):
    def __init__(self, args: ModelArgs, sliding: bool) -> None:
        super().__init__()
        self.width = args.head_dim or args.hidden_size // args.num_attention_heads
        queries, keys = args.num_attention_heads * self.width, args.num_key_value_heads * self.width
        self.q_proj = nn.Linear(args.hidden_size, queries, args.attention_bias)
        self.k_proj = nn.Linear(args.hidden_size, keys, args.attention_bias)
        self.v_proj = nn.Linear(args.hidden_size, keys, args.attention_bias)
        self.o_proj = nn.Linear(queries, args.hidden_size, args.attention_bias)
        self.q_norm = nn.RMSNorm(self.width, args.rms_norm_eps)
        self.k_norm = nn.RMSNorm(self.width, args.rms_norm_eps)
        # Only the sliding layers know positions.
        self.window = args.sliding_window if sliding else None
        self.rope = initialize_rope(self.width, args.rope_theta, False, args.rope_scaling, args.max_position_embeddings)

    def __call__(self, x: mx.array, cache: Any) -> mx.array:
        mask = create_attention_mask(x, cache, window_size=self.window)
        q, k, v = (
            mx.unflatten(project(x), -1, (-1, self.width)).swapaxes(1, 2)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        q, k = self.q_norm(q), self.k_norm(k)
        if self.window:
            offset = 0 if cache is None else cache.offset
            q, k = self.rope(q, offset=offset), self.rope(k, offset=offset)
        if cache is not None:
            k, v = cache.update_and_fetch(k, v)
        heads = scaled_dot_product_attention(q, k, v, cache, self.width**-0.5, mask)
        return self.o_proj(heads.swapaxes(1, 2).flatten(-2))


class SharedExpert(nn.Module):
    def __init__(self, hidden: int, width: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(hidden, width, False)
        self.up_proj = nn.Linear(hidden, width, False)
        self.down_proj = nn.Linear(width, hidden, False)

    def __call__(self, x: mx.array) -> mx.array:
        return self.down_proj(nn.silu(self.gate_proj(x)) * self.up_proj(x))


class Experts(nn.Module):
    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        self.top_k, self.normalize = args.num_experts_per_tok, args.norm_topk_prob
        self.gate = nn.Linear(args.hidden_size, args.num_experts, False)
        self.expert_bias = mx.zeros(args.num_experts, mx.float32)
        self.switch_mlp = SwitchGLU(args.hidden_size, args.moe_intermediate_size, args.num_experts)
        self.shared_experts = SharedExpert(args.hidden_size, args.shared_expert_intermediate_size)

    def __call__(self, x: mx.array) -> mx.array:
        # In 16 bits, near ties between experts would fall either way.
        logits = self.gate(x.astype(mx.float32))
        chosen = mx.argpartition(-(logits + self.expert_bias), self.top_k - 1, axis=-1)[..., : self.top_k]
        weights = mx.sigmoid(mx.take_along_axis(logits, chosen, axis=-1))
        if self.normalize:
            weights = weights / weights.sum(-1, keepdims=True)
        routed = (self.switch_mlp(x, chosen) * weights[..., None]).sum(-2)
        return routed.astype(x.dtype) + self.shared_experts(x)


class Layer(nn.Module):
    def __init__(self, args: ModelArgs, kind: str) -> None:
        super().__init__()
        self.self_attn = Attention(args, kind == "sliding_attention")
        self.mlp = Experts(args)
        self.input_layernorm, self.post_attn_norm, self.post_attention_layernorm, self.post_ffn_norm = (
            nn.RMSNorm(args.hidden_size, args.rms_norm_eps) for _ in range(4)
        )

    def __call__(self, x: mx.array, cache: Any) -> mx.array:
        x = x + self.post_attn_norm(self.self_attn(self.input_layernorm(x), cache))
        return x + self.post_ffn_norm(self.mlp(self.post_attention_layernorm(x)))


class Trunk(nn.Module):
    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(args.vocab_size, args.hidden_size)
        self.layers = [Layer(args, kind) for kind in args.layer_types[: args.num_hidden_layers]]
        self.norm = nn.RMSNorm(args.hidden_size, args.rms_norm_eps)


class Model(nn.Module):
    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        self.args, self.model_type = args, args.model_type
        self.model = Trunk(args)
        if not args.tie_word_embeddings:
            self.lm_head = nn.Linear(args.hidden_size, args.vocab_size, False)

    def __call__(self, inputs: mx.array, cache: list[Any] | None = None) -> mx.array:
        x = self.model.embed_tokens(inputs)
        for layer, layer_cache in zip(self.layers, cache or [None] * len(self.layers), strict=True):
            x = layer(x, layer_cache)
        head = self.model.embed_tokens.as_linear if self.args.tie_word_embeddings else self.lm_head
        return head(self.model.norm(x).astype(mx.float32))

    @property
    def layers(self) -> list[Layer]:
        return self.model.layers

    def make_cache(self) -> list[Any]:
        windows = [layer.self_attn.window for layer in self.layers]
        return [RotatingKVCache(window) if window else KVCache() for window in windows]
