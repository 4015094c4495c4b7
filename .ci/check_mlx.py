"""Builds of the oracles through whichever stock mlx_lm is on the path: check_mlx.py QUANTLOOM_BINARY."""

import ctypes.util
import inspect
import itertools
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

# MLX's Linux wheel carries a very slow BLAS; one that is loaded first takes its place.
if blas := ctypes.util.find_library("openblas"):
    ctypes.CDLL(blas, ctypes.RTLD_GLOBAL)

import mlx.core as mx
import mlx_lm
import numpy as np
from mlx_lm.utils import dequantize_model, load_model, load_tokenizer

FIXTURES = Path(__file__).resolve().parent.parent / "fixtures"
MOE, DENSE = FIXTURES / "qwen35moe", FIXTURES / "qwen35"
MOE_GGUF = MOE / "gguf/tiny-qwen35moe-Q8_0-00001-of-00003.gguf"


def quantloom(*arguments: object, status: int = 0) -> Any:
    done = subprocess.run([sys.argv[1], *map(str, arguments), "--json"], capture_output=True, text=True, check=False)
    assert done.returncode == status, done.stdout + done.stderr
    return json.loads(done.stdout)


def tensors(folder: Path) -> dict[str, Any]:
    files: list[Any] = [mx.load(str(path)) for path in folder.glob("*.safetensors")]
    return {name: tensor for file in files for name, tensor in file.items()}


def log_probabilities(logits: Any) -> Any:
    return np.array(logits - mx.logsumexp(logits, axis=-1, keepdims=True), np.float64)


def load(build: Path) -> Any:
    # Older releases run a build's own model file unasked.
    options = {"trust_remote_code": True} if "trust_remote_code" in inspect.signature(load_model).parameters else {}
    return load_model(build, **options)[0]


def predictions(build: Path, tokens: Any) -> Any:
    model = load(build)
    model.set_dtype(mx.float32)
    return log_probabilities(dequantize_model(model)(tokens))


def mean_kl(reference: Any, candidate: Any) -> float:
    return float((np.exp(reference) * (reference - candidate)).sum(-1).mean())


def oracle_kl(oracle: Path, build: Path) -> float:
    expected = tensors(oracle)
    return mean_kl(log_probabilities(expected["logits"]), predictions(build, expected["tokens"]))


def check_oracles_at_8_bits(out: Path) -> None:
    for oracle, source in [(MOE, MOE_GGUF), (MOE, MOE / "hf"), (DENSE, DENSE / "gguf"), (DENSE, DENSE / "hf")]:
        for options in (["--tokens", "1024"], ["--method", "stock", "--no-mtp"]):
            quantloom("convert", source, "-o", out, "--force", "--bits", 8, *options)
            kl = oracle_kl(oracle, out)
            print(f"  {source.relative_to(FIXTURES)} {' '.join(options)}: KL {kl:.5f}")
            assert kl < 0.004


def check_qwen3_from_either_format(out: Path) -> None:
    for oracle, source in itertools.product([FIXTURES / "qwen3", FIXTURES / "qwen3moe"], ["hf", "gguf"]):
        quantloom("convert", oracle / source, "-o", out, "--force", "--bpw", 8.5, "--tokens", 1024)
        kl = oracle_kl(oracle, out)
        print(f"  {oracle.name} from {source}: KL {kl:.5f}")
        assert kl < 0.004


def check_mixed_bits_and_that_our_score_is_the_loaders(out: Path) -> None:
    quantloom("convert", MOE_GGUF, "-o", out, "--force", "--size", "3.2MB", "--imatrix", MOE / "imatrix.gguf")
    text = FIXTURES / "prose.txt"
    tokens = mx.array(load_tokenizer(MOE / "hf").encode(text.read_text())[:384]).reshape(4, 96)
    theirs = mean_kl(predictions(MOE / "hf", tokens), predictions(out, tokens))
    ours = quantloom("score", MOE / "hf", out, "--text", text, "--windows", 4, "--length", 96)["candidates"][0]["kl"]
    assert theirs < 0.05 and abs(ours / theirs - 1) < 0.01, (ours, theirs)


def check_kolibri_through_its_own_model_file(out: Path) -> None:
    kolibri, text = FIXTURES / "kolibri", FIXTURES / "prose.txt"
    exact, policy = out.with_name("exact"), out.with_name("float.toml")
    policy.write_text("version = 1\n[[rule]]\nbits = 16")
    quantloom("convert", kolibri / "hf", "-o", exact, "--policy", policy, "--method", "stock")
    assert oracle_kl(kolibri, exact) < 1e-6
    tokens = mx.array(load_tokenizer(exact).encode(text.read_text())[:384]).reshape(4, 96)
    for (name, limit), source in itertools.product([("mixed2", 0.3), ("mixed23", 0.2), ("q8", 0.004)], ["hf", "gguf"]):
        quantloom("convert", kolibri / source, "-o", out, "--force", "--policy", name, "--tokens", 1024)
        kl, theirs = oracle_kl(kolibri, out), mean_kl(predictions(exact, tokens), predictions(out, tokens))
        ours = quantloom("score", kolibri / "hf", out, "--text", text, "--windows", 4, "--length", 96)
        print(f"  {name} from {source}: KL {kl:.5f}")
        assert kl < limit and abs(ours["candidates"][0]["kl"] / theirs - 1) < 0.01, (ours, theirs)
    assert quantloom("verify", out)["passed"]

    # As it really runs: packed, in 16 bits, and a token at a time past the sliding window.
    model = load(out)
    cache = model.make_cache()
    steps = [model(tokens[:1, :20], cache), *(model(tokens[:1, at : at + 1], cache) for at in range(20, 48))]
    assert steps[0].dtype == mx.float32
    assert mean_kl(predictions(out, tokens[:1, :48]), log_probabilities(mx.concatenate(steps, 1))) < 0.004


def check_stock_is_mx_quantize(out: Path) -> None:
    source = tensors(DENSE / "hf")
    for bits, group, dtype in itertools.product([2, 3, 4, 5, 6, 8], [32, 64, 128], ["bf16", "f16"]):
        options = ["--bits", bits, "--group", group, "--dtype", dtype, "--method", "stock", "--no-mtp"]
        quantloom("convert", DENSE / "hf", "-o", out, "--force", *options)
        build = tensors(out)
        modules = [name.removesuffix(".scales") for name in build if name.endswith(".scales")]
        assert len(modules) == 32
        for module in modules:
            weight = source[module.replace("language_model.model", "model.language_model") + ".weight"]
            expected = mx.quantize(weight.astype(mx.bfloat16 if dtype == "bf16" else mx.float16), group, bits)
            for part, wanted in zip(["weight", "scales", "biases"], expected, strict=True):
                assert mx.array_equal(build[f"{module}.{part}"], wanted), (module, part, bits, group, dtype)


def check_a_graft_leaves_an_mlx_lm_build_as_good(out: Path) -> None:
    build = out.with_name("theirs")
    mlx_lm.convert(str(MOE / "hf"), str(build), quantize=True, q_bits=8)
    before = oracle_kl(MOE, build)
    # mlx_lm drops the head, but leaves the config's word for it.
    assert quantloom("verify", build, status=1)["problems"] == [
        "config.json declares an MTP head, but no shard holds one"
    ]
    quantloom("graft", build, "--from", MOE / "gguf/mtp-tiny-qwen35moe-Q8_0.gguf")
    found = quantloom("inspect", build)
    assert found["mtp_head"] and not found["problems"] and quantloom("verify", build)["passed"], found
    assert before < 0.004 and abs(oracle_kl(MOE, build) - before) < 1e-3


def check_tokens_prompt_and_stops_from_a_gguf_alone(out: Path) -> None:
    quantloom("convert", MOE_GGUF, "-o", out, "--force", "--bits", 4, "--method", "stock")
    ours, theirs = mlx_lm.load(str(out))[1], load_tokenizer(MOE / "hf")
    chat = [{"role": "user", "content": (FIXTURES / "prose.txt").read_text() + "e\u0301  12 <think>日本語"}]
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True) for tokenizer in (ours, theirs)]
    assert prompts[0] == prompts[1] and len(prompts[0]) > 1000
    assert set(ours.eos_token_ids) == {600, 602}


if __name__ == "__main__":
    checks = [function for name, function in globals().copy().items() if name.startswith("check_")]
    with tempfile.TemporaryDirectory() as scratch:
        for check in checks:
            print(f"mlx-lm {mlx_lm.__version__}: {check.__name__}")
            check(Path(scratch) / "out")
    print(f"mlx: {len(checks)} passed, 0 failed")
