"""Tiny seeded models must give transformers' logits in our forward pass and, converted, in stock mlx-lm.

Usage: logits.py QUANTLOOM_BINARY [PART_OF_A_CASE_NAME]
"""

import copy
import ctypes.util
import inspect
import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

# MLX's Linux wheel carries a very slow BLAS; one that is loaded first takes its place.
if blas := ctypes.util.find_library("openblas"):
    ctypes.CDLL(blas, ctypes.RTLD_GLOBAL)

import mlx.core as mx
import mlx_lm
import numpy as np
import transformers
from mlx_lm.utils import load_model
from safetensors.torch import load_file, save_file

TOKENIZER = Path(__file__).resolve().parents[2] / "fixtures/kolibri/hf"
END_TOKEN = 631
TOKENS = [*np.random.default_rng(0).integers(0, 600, 79).tolist(), END_TOKEN]
PROMPT_LENGTH = 40
# The logits have a deviation of about 1, and every misreading below moves some by more than 0.05.
TOLERANCE = 5e-3

Json = dict[str, Any]
Edit = Callable[[Path], None]

SHAPE: Json = {
    "vocab_size": 640,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "eos_token_id": END_TOKEN,
    "bos_token_id": None,
}
EXPERTS: Json = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
DELTA: Json = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
ARCHITECTURES: dict[str, Json] = {
    "llama": {"intermediate_size": 96},
    "granitemoe": {
        "intermediate_size": 32,
        "num_local_experts": 4,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.5,
        "attention_multiplier": 0.2,
        "logits_scaling": 1.5,
    },
    "qwen3": {"intermediate_size": 96, "head_dim": 32},
    "qwen3_moe": {**EXPERTS, "intermediate_size": 96, "norm_topk_prob": True},
    "qwen3_5_text": {**DELTA, "intermediate_size": 96},
    "qwen3_5_moe_text": {**DELTA, **EXPERTS, "shared_expert_intermediate_size": 32},
    "kolibri1": {
        **EXPERTS,
        "head_dim": 32,
        "shared_expert_intermediate_size": 32,
        "sliding_window": 9,
        "layer_types": ["sliding_attention", "full_attention"],
    },
}
YARN: Json = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
LLAMA3: Json = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@dataclass
class Case:
    name: str
    model_type: str
    # Given to the model that is made.
    made_with: Json = field(default_factory=dict)
    saved_with: Json = field(default_factory=dict)
    # Applied to its folder before transformers, the truth, reads it again.
    edits: list[Edit] = field(default_factory=list)
    # Applied after that, for layouts that mean the same and that transformers does not load.
    late_edits: list[Edit] = field(default_factory=list)
    # Applied to the build, whose truth is then what mlx-lm makes of it.
    build_edits: list[Edit] = field(default_factory=list)
    # What the refusal must say, if mlx-lm cannot compute the model.
    refusal: str | None = None


def config(*without: str, **fields: Any) -> Edit:
    def edit(folder: Path) -> None:
        whole = json.loads((folder / "config.json").read_text())
        text = whole.get("text_config", whole)
        for key in without:
            text.pop(key)
        text.update(fields)
        (folder / "config.json").write_text(json.dumps(whole))

    return edit


def tensors(change: Callable[[Json], Json]) -> Edit:
    def edit(folder: Path) -> None:
        path = folder / "model.safetensors"
        save_file({name: tensor.clone() for name, tensor in change(load_file(path)).items()}, path, {"format": "pt"})

    return edit


def renamed(old: str, new: str) -> Edit:
    return tensors(lambda stored: {name.replace(old, new, 1): tensor for name, tensor in stored.items()})


def with_tensor(name: str, *shape: int) -> Edit:
    return tensors(lambda stored: {**stored, name: torch.full(shape, 0.5)})


def nest_config(folder: Path) -> None:
    text = json.loads((folder / "config.json").read_text())
    outer = {"model_type": text["model_type"].removesuffix("_text"), "text_config": text}
    (folder / "config.json").write_text(json.dumps(outer))


def write_stale_index(folder: Path) -> None:
    weight_map = dict.fromkeys(load_file(folder / "model.safetensors"), "model-00001-of-00002.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def add_other_single_file(folder: Path) -> None:
    stored = {name: tensor for path in folder.glob("model-*") for name, tensor in load_file(path).items()}
    stored["model.norm.weight"] = stored["model.norm.weight"] * 2
    save_file(stored, folder / "model.safetensors", {"format": "pt"})


def to_converted_form(stored: Json) -> Json:
    def convert(name: str, tensor: Any) -> Any:
        if name.endswith("conv1d.weight"):
            return tensor.transpose(1, 2).contiguous()
        return tensor + 1 if name.endswith("norm.weight") and "linear_attn" not in name else tensor

    return {name: convert(name, tensor) for name, tensor in stored.items()}


def rope(name: str, model_type: str, table: Json, refusal: str | None = None) -> Case:
    edit = config(rope_parameters={"rope_theta": 500.0, **table})
    return Case(f"{name} RoPE", model_type, edits=[edit], refusal=refusal)


TIED: Json = {"tie_word_embeddings": True}
SHARDED: Json = {"max_shard_size": "60KB"}
LONG_ROPE: Json = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "original_max_position_embeddings": 96}
CASES = [
    *(Case("plain", model_type) for model_type in ARCHITECTURES),
    *(Case("tied and sharded", model_type, TIED, SHARDED) for model_type in ARCHITECTURES),
    *(
        Case("names as in memory", model_type, saved_with={"save_original_format": False})
        for model_type in ["granitemoe", "qwen3_moe", "qwen3_5_moe_text", "kolibri1"]
    ),
    *(Case("biases", name, {"attention_bias": True}) for name in ["granitemoe", "qwen3_5_text"]),
    Case("biases", "llama", {"attention_bias": True, "mlp_bias": True}),
    Case("biases", "qwen3", {"attention_bias": True}, refusal="attention_bias"),
    Case("a bias switch that it lacks", "kolibri1", edits=[config(attention_bias=True)]),
    # RoPE.
    rope("linear", "granitemoe", {"type": "linear", "factor": 3.0}),
    rope("Llama 3", "llama", {**LLAMA3, "original_max_position_embeddings": 32}),
    rope("contextless Llama 3", "llama", LLAMA3),
    rope("proportional", "llama", {"rope_type": "proportional", "partial_rotary_factor": 0.5, "factor": 2.0}),
    *(rope("YaRN", name, YARN) for name in ["llama", "qwen3", "qwen3_5_text", "kolibri1"]),
    rope("YaRN", "qwen3_moe", YARN, "rope_scaling"),
    rope("contextless YaRN", "qwen3", {"rope_type": "yarn", "factor": 4.0}),
    rope("factorless YaRN", "qwen3", {**YARN, "factor": None, "beta_fast": None}),
    rope("YaRN with both mscales", "qwen3", {**YARN, "mscale": 3.0, "mscale_all_dim": 0.5}),
    rope("YaRN with one mscale", "llama", {**YARN, "mscale": 3.0}),
    rope("YaRN with betas", "llama", {**YARN, "beta_fast": 2.0, "beta_slow": 0.25}),
    *(rope("attention_factor", name, {**YARN, "attention_factor": 0.8}) for name in ["granitemoe", "qwen3_5_text"]),
    rope("untruncated", "llama", {**YARN, "truncate": False}, "truncate"),
    rope("dynamic", "llama", {"rope_type": "dynamic", "factor": 2.0}, "dynamic"),
    rope("long", "llama", {"rope_type": "longrope", **LONG_ROPE}, "longrope"),
    rope("partial", "llama", {"rope_type": "default", "partial_rotary_factor": 0.5}, "partial_rotary_factor"),
    rope("half", "qwen3_5_text", {"rope_type": "default", "partial_rotary_factor": 0.5}),
    *(
        Case("flat RoPE fields", name, edits=[config("rope_parameters", rope_theta=500.0, rope_scaling=YARN)])
        for name in ["llama", "qwen3_5_text"]
    ),
    *(
        Case("YaRN beside default RoPE", name, {"rope_theta": 500.0}, edits=[config(rope_scaling=YARN)])
        for name in ["qwen3", "qwen3_5_text"]
    ),
    Case("an outer context", "llama", edits=[config(rope_scaling=YARN, original_max_position_embeddings=512)]),
    # Fields that only one of the runtimes reads, or for which they have other defaults.
    Case("defaults", "llama", edits=[config("rope_parameters", "tie_word_embeddings", "rms_norm_eps", "head_dim")]),
    Case("defaults", "granitemoe", edits=[config("rope_parameters", "logits_scaling", "attention_multiplier")]),
    Case("defaults", "qwen3", {"head_dim": 128}, edits=[config("head_dim", "rope_parameters", "layer_types")]),
    Case("defaults", "qwen3_5_text", edits=[config("rope_parameters")]),
    Case("mlx-lm's RoPE layout", "llama", edits=[config(rope_traditional=True)]),
    Case("windows", "llama", edits=[config(layer_types=["sliding_attention", "full_attention"], sliding_window=8)]),
    Case("a window on no layer", "qwen3", {"use_sliding_window": True, "sliding_window": 8}),
    Case("windows", "qwen3_moe", {"use_sliding_window": True, "sliding_window": 8}, refusal="use_sliding_window"),
    Case("a dense layer", "qwen3_moe", {"mlp_only_layers": [0]}),
    Case("a routing switch that it lacks", "qwen3_5_moe_text", edits=[config(norm_topk_prob=False)]),
    Case("normalized routing", "kolibri1", {"norm_topk_prob": True}),
    Case("a wrong interval", "qwen3_5_text", edits=[config(full_attention_interval=1)]),
    Case("wide heads", "llama", {"head_dim": 32}),
    Case("wide heads", "granitemoe", {"head_dim": 32}, refusal="head_dim"),
    Case("GELU", "llama", {"hidden_act": "gelu"}, refusal="hidden_act"),
    Case("attention both ways", "qwen3", edits=[config(is_causal=False)], refusal="is_causal"),
    # Tensors and files.
    *(Case("tied, with another head", name, edits=[config(**TIED)]) for name in ["llama", "qwen3_5_text"]),
    Case("tied, with only the head", "llama", TIED, edits=[renamed("model.embed_tokens", "lm_head")]),
    Case("no prefix", "qwen3", TIED, edits=[renamed("model.", "")]),
    Case("nested", "qwen3_5_moe_text", edits=[nest_config]),
    Case(
        "a repeated prefix and a nested tower",
        "qwen3_5_text",
        late_edits=[
            nest_config,
            renamed("model.", "model.language_model."),
            with_tensor("model.language_model.visual.pos_embed.weight", 4),
        ],
    ),
    Case("converted norms", "qwen3_5_text", late_edits=[tensors(to_converted_form)]),
    Case("unused tensors", "llama", edits=[with_tensor("model.layers.0.self_attn.q_proj.bias", 64)]),
    Case("fewer layers than are stored", "llama", edits=[config(num_hidden_layers=1)]),
    Case("a missing head", "llama", TIED, edits=[config(tie_word_embeddings=False)], refusal="lm_head"),
    Case("a stale index", "llama", edits=[write_stale_index]),
    Case("one file beside shards", "llama", saved_with=SHARDED, edits=[add_other_single_file]),
    # Builds that another tool has written.
    Case("a build's nested theta", "llama", build_edits=[config("rope_theta", rope_parameters={"rope_theta": 50.0})]),
    Case("a build's lone mscale", "qwen3", build_edits=[config(rope_scaling={**YARN, "mscale": 3.0})]),
    Case("a build's idle scaling", "qwen3_moe", build_edits=[config(rope_scaling=YARN)]),
    Case("a build's default tie", "llama", TIED, build_edits=[config("tie_word_embeddings")]),
    Case("a build's flat theta", "qwen3_5_text", build_edits=[config("rope_parameters", rope_theta=50.0)]),
]


def make(case: Case, folder: Path) -> None:
    """Saves a model whose weights are large enough for every part to matter, and exact in bf16."""
    torch.manual_seed(0)
    fields = copy.deepcopy({**SHAPE, **ARCHITECTURES[case.model_type], **case.made_with})
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(case.model_type, **fields))
    for tensor in model.state_dict().values():
        if tensor.ndim == 1:
            tensor.copy_(((tensor + 0.25 * torch.randn_like(tensor)) * 32).round() / 32)
        else:
            tensor.normal_(0, tensor.shape[-1] ** -0.5)
    model.to(torch.bfloat16).save_pretrained(folder, **case.saved_with)
    for name in ["tokenizer.json", "tokenizer_config.json"]:
        shutil.copy(TOKENIZER / name, folder)


def quantloom(*arguments: object) -> Any:
    done = subprocess.run([sys.argv[1], *map(str, arguments), "--json"], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr.strip()
    return json.loads(done.stdout)


def transformers_logits(folder: Path) -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model(torch.tensor([TOKENS]), use_cache=False).logits[0].numpy()


def mlx_logits(build: Path) -> Any:
    # Older releases run a build's own model file unasked.
    options = {"trust_remote_code": True} if "trust_remote_code" in inspect.signature(load_model).parameters else {}
    model = load_model(build, **options)[0]
    model.set_dtype(mx.float32)
    return np.array(model(mx.array([TOKENS]))[0])


def assert_our_forward_pass_gives(logits: Any, folder: Path, scratch: Path) -> None:
    """`score` shows logits only as a perplexity for each language, so each case is one and ends at another token."""
    ends = range(PROMPT_LENGTH, len(TOKENS) - 1, 4)
    cases = [
        {"id": str(end), "language": str(end), "split": "heldout", "tokens": TOKENS[:end], "target": [TOKENS[end]]}
        for end in ends
    ]
    (scratch / "suite.json").write_text(json.dumps({"version": 1, "cases": cases}))
    report = quantloom("score", folder, folder, "--suite", scratch / "suite.json", "--no-gates")
    ours = np.log([report["candidates"][0]["languages"][str(end)]["ppl_reference"] for end in ends])
    surprise = -torch.tensor(logits).log_softmax(-1).numpy()
    theirs = [(surprise[end - 1, TOKENS[end]] + surprise[end, END_TOKEN]) / 2 for end in ends]
    gap = np.abs(ours - theirs).max()
    assert gap < TOLERANCE, f"our forward pass is off by {gap:.4f}"


def check(case: Case, scratch: Path) -> None:
    source, build, policy = scratch / "source", scratch / "build", scratch / "float.toml"
    make(case, source)
    for edit in case.edits:
        edit(source)
    expected = transformers_logits(source)
    for edit in case.late_edits:
        edit(source)

    policy.write_text("version = 1\n[[rule]]\nbits = 16")
    try:
        quantloom("convert", source, "-o", build, "--policy", policy, "--method", "stock")
    except AssertionError as refused:
        assert case.refusal and case.refusal in str(refused), f"it is refused: {refused}"
        return
    assert not case.refusal, f"it is not refused for {case.refusal}"
    gap = np.abs(mlx_logits(build) - expected).max()
    assert gap < TOLERANCE, f"mlx-lm is off by {gap:.4f}"

    for edit in case.build_edits:
        edit(build)
    if case.build_edits:
        assert_our_forward_pass_gives(mlx_logits(build), build, scratch)
    else:
        assert_our_forward_pass_gives(expected, source, scratch)


def main() -> None:
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    cases = [case for case in CASES if "".join(sys.argv[2:]) in f"{case.model_type}, {case.name}"]
    failed = 0
    for case in cases:
        with tempfile.TemporaryDirectory() as scratch:
            try:
                check(case, Path(scratch))
            # A loader's own complaint about a build is a failure like any other.
            except Exception as error:
                failed += 1
                print(f"FAILED {case.model_type}, {case.name}: {str(error)[:300]}", flush=True)
    print(f"logits, mlx-lm {mlx_lm.__version__}: {len(cases) - failed} passed, {failed} failed")
    sys.exit(1 if failed or not cases else 0)


if __name__ == "__main__":
    main()
