"""Token ids, chats and stop tokens, against each source's own runtime: tokens.py QUANTLOOM_BINARY [WORD].

transformers is the truth for folders, and llama-tokenize for GGUFs. Each is compared with the build in whichever stock
mlx_lm is on the path, and with the tokens that quantloom itself scores. WORD picks the cases with it in their names.
"""

import json
import re
import subprocess
import sys
import tempfile
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import gguf
import mlx.core as mx
import numpy as np
import transformers
from mlx_lm.utils import load_config, load_tokenizer
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers.utils.chat_template_utils import render_jinja_template

FIXTURES = Path(__file__).resolve().parents[2] / "fixtures"
ROWS = 2048
WIDTH = 64

PLAIN = (
    "It's   1234567 o'clock,  12 I'LL we'Re camelCaseWord HTTPServer ÉcoleÉté straße ΑθήναΜου Привет ǅx µm\n\n"
    "  x\t\t9 a+b=c<d>^e|f`g` $5 (paren), [sq]... a/b://c!\r\n/\n \n\n  def f(x_1):\n      return 3.14159 #ok  \n"
    "日本語のテキスト、カナ。漢字123 한국어 문장！“q” ½²3 ٣٤٥٦ 😀😀 end\u00a0nb\u3000wide \u2003em — ok…yes ?! .word  "
)
MARKS = "नमस्ते दुनिया สวัสดี e\u0301te\u0301 a\u200db ~x~~"
SPECIAL = "<|im_start|>a <|im_end|> b<|endoftext|> <think>\n<tool> <new>  <pad> </s><s> <|extra|>c <fim_pad><PRE>"
CHAT = [
    {"role": "user", "content": " 1 + 12?"},
    {"role": "assistant", "content": "é"},
    {"role": "user", "content": "x"},
]
TOOLS = [{"name": "add", "parameters": {"a": 1}}]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TOOL_TEMPLATE = "Tools: {{ tools | tojson }}\n" + TEMPLATE
ADDED = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]

RULES = """default falcon gpt-2 phi-2 gigachat a.x-4.0 mellum exaone4 mpt olmo jais trillion granite-docling smollm
refact starcoder command-r codeshell exaone minerva-7b mellum2 llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 lfm2
jina-v5-nano smaug-bpe dbrx chatglm-bpe glm4 glm5 qwen2 deepseek-r1-qwen kormo f2llmv2 domyn-edge megrez stablelm2
hunyuan solar-open grok-2 bailingmoe bailingmoe2 llada-moe qwen35 laguna seed-coder ufakzeka k2-horizon exaone-moe
minicpm5 tekken pixtral tekken-num3 gpt-4o llama4 kanana2 talkie minimax-m2 inkling2 granite-embed-multi-97m youtu
deepseek-llm deepseek-coder deepseek-v3 hunyuan-dense hy_v4 joyai-llm poro-chat bloom gpt3-finnish viking zonos3"""

# llama.cpp has changed these since build 9222, conda-forge's: the first in what they do to MARKS, the others outright.
REVISED_FOR_MARKS = "tekken gpt-4o llama4 kanana2 minimax-m2 deepseek-v3 hunyuan-dense joyai-llm".split()
REVISED = ["glm4", "pixtral"]


@dataclass
class Reading:
    """What a runtime makes of a model."""

    text: list[int]
    chats: list[list[int]] = field(default_factory=list)
    stops: set[int] = field(default_factory=set)


@dataclass
class Case:
    source: Path
    sample: str
    truth: Reading
    # A suite's prompt ends before the token that some tokenizers put after a text.
    appends_eos: bool = False


class UnknownRule(Exception):
    """The installed llama.cpp is older than the rule."""


def trained(tokenizer: Tokenizer, size: int, **options: Any) -> Tokenizer:
    """Merges are learnt across words, so a cut in the wrong place changes the ids."""
    text = PLAIN + MARKS + SPECIAL
    pieces = [text[start : start + length] for length in (2, 3, 5) for start in range(len(text))]
    tokenizer.train_from_iterator(pieces, trainers.BpeTrainer(vocab_size=size, show_progress=False, **options))
    return tokenizer


@cache
def byte_level_text(size: int) -> str:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trained(tokenizer, size, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), max_token_length=8)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), tokenizer.pre_tokenizer])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(ADDED)
    tokenizer.add_tokens(["<think>"])
    return tokenizer.to_str()


def byte_level(first: str | None = None, size: int = 1500) -> Any:
    tokenizer = Tokenizer.from_str(byte_level_text(size))
    if first:
        marks = [(first, tokenizer.token_to_id(first))]
        tokenizer.post_processor = processors.TemplateProcessing(single=f"{first} $A", special_tokens=marks)
    return json.loads(tokenizer.to_str())


def sentence_piece() -> Any:
    tokenizer = Tokenizer(models.BPE(byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    trained(tokenizer, 900, special_tokens=["<unk>", "<s>", "</s>"], limit_alphabet=90)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    definition = json.loads(tokenizer.to_str())
    vocabulary = definition["model"]["vocab"]
    for byte in range(256):
        vocabulary[f"<0x{byte:02X}>"] = len(vocabulary)
    return definition


def noise(*shape: int) -> Any:
    return np.random.default_rng(0).normal(0, 0.1, shape).astype(np.float32)


def write_weights(folder: Path, model_type: str) -> None:
    if model_type.startswith("qwen"):
        oracle = FIXTURES / ("qwen3" if model_type == "qwen3" else "qwen35") / "hf"
        config = json.loads((oracle / "config.json").read_text())
        stored: Any = mx.load(str(next(oracle.glob("*.safetensors"))))
        text = config.get("text_config", config)
        for name in [name for name in stored if "embed_tokens" in name or "lm_head" in name]:
            stored[name] = mx.array(noise(ROWS, text["hidden_size"])).astype(mx.bfloat16)
        text |= {"vocab_size": ROWS, "eos_token_id": None}
        config = text if model_type.endswith("_text") else config
    else:
        config = {"model_type": model_type, "hidden_size": WIDTH, "intermediate_size": WIDTH, "vocab_size": ROWS}
        config |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "rms_norm_eps": 1e-5}
        config |= {"rope_theta": 1e4, "tie_word_embeddings": True, "max_position_embeddings": 4096}
        layer = {f"self_attn.{part}_proj": (WIDTH, WIDTH) for part in "qkvo"}
        if model_type == "llama":
            layer |= {f"mlp.{part}_proj": (WIDTH, WIDTH) for part in ("gate", "up", "down")}
        else:
            config |= {"num_local_experts": 2, "num_experts_per_tok": 1, "logits_scaling": 1.0}
            config |= {f"{part}_multiplier": 1.0 for part in ("embedding", "residual", "attention")}
        shapes: dict[str, tuple[int, ...]] = {"embed_tokens": (ROWS, WIDTH), "norm": (WIDTH,)}
        shapes |= {f"layers.0.{name}": shape for name, shape in layer.items()}
        shapes |= {f"layers.0.{name}_layernorm": (WIDTH,) for name in ("input", "post_attention")}
        if model_type == "granitemoe":
            experts = {"router.layer": (2, WIDTH), "input_linear": (2, 2 * WIDTH, WIDTH)}
            experts |= {"output_linear": (2, WIDTH, WIDTH)}
            shapes |= {f"layers.0.block_sparse_moe.{name}": shape for name, shape in experts.items()}
        stored = {f"model.{name}.weight": mx.array(noise(*shape)) for name, shape in shapes.items()}
    (folder / "config.json").write_text(json.dumps(config))
    mx.save_safetensors(str(folder / "model.safetensors"), stored, {"format": "pt"})


def read_with(tokenizer: Any, sample: str, chats: bool) -> Reading:
    def chat(tools: Any) -> list[int]:
        return list(tokenizer.apply_chat_template(CHAT, tools=tools, add_generation_prompt=True, return_dict=False))

    return Reading(tokenizer.encode(sample), [chat(None), chat(TOOLS)] if chats else [])


def folder_case(model_type: str, config: dict[str, Any], files: dict[str, Any], work: Path) -> Case:
    """`files` are added to a byte-level tokenizer's, and one that is None is left out."""
    folder = work / "source"
    folder.mkdir()
    write_weights(folder, model_type)
    config = {"eos_token": "<|im_end|>", "chat_template": TEMPLATE} | config
    config = {key: value for key, value in config.items() if value is not ...}
    for name, contents in ({"tokenizer.json": byte_level(), "tokenizer_config.json": config} | files).items():
        if contents is not None:
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(contents if isinstance(contents, str) else json.dumps(contents))
    sample = PLAIN + MARKS + SPECIAL
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    truth = read_with(tokenizer, sample, chats=True)
    truth.stops = {tokenizer.eos_token_id, *files.get("generation_config.json", {}).get("eos_token_id", [])}
    return Case(folder, sample, truth, appends_eos=truth.text[-1] == tokenizer.eos_token_id)


def folder_cases() -> Iterator[tuple[str, Callable[[Path], Case]]]:
    def case(name: str, model_type: str, files: Any = None, **config: Any) -> tuple[str, Callable[[Path], Case]]:
        return f"{model_type} folder, {name}", partial(folder_case, model_type, config, files or {})

    definition = byte_level()
    size = len(definition["model"]["vocab"])
    listed = {str(token.pop("id")): token for token in byte_level()["added_tokens"]}
    bare = {"tokenizer.json": definition | {"added_tokens": []}}
    merges = "#version: 0.2\n" + "".join(f"{left} {right}\n" for left, right in definition["model"]["merges"])
    pair = {"tokenizer.json": None, "vocab.json": definition["model"]["vocab"], "merges.txt": merges}
    with_bos = {"tokenizer.json": byte_level(first="<|endoftext|>")}
    spm = {"tokenizer.json": sentence_piece()}
    generic = "PreTrainedTokenizerFast"

    for model_type in ("llama", "granitemoe", "qwen3", "qwen3_5", "qwen3_5_text"):
        yield case("no class", model_type)
        for name in (generic, "GPT2Tokenizer", "Qwen2TokenizerFast"):
            yield case(name, model_type, tokenizer_class=name)
        yield case("tokens only in the config", model_type, bare, added_tokens_decoder=listed)
    yield case("GPT2 with a prefix space", "llama", tokenizer_class="GPT2Tokenizer", add_prefix_space=True)
    yield case("NeoX drops BOS", "llama", with_bos, tokenizer_class="GPTNeoXTokenizer", eos_token=...)
    yield case("Llama's class on bytes", "llama", with_bos, tokenizer_class="LlamaTokenizerFast")
    for name in ("LlamaTokenizer", "CodeLlamaTokenizer", "GemmaTokenizer", generic):
        yield case(f"SentencePiece as {name}", "llama", spm, tokenizer_class=name, eos_token="</s>")
    yield case("legacy SentencePiece", "llama", spm, tokenizer_class="LlamaTokenizer", legacy=True, eos_token=...)
    yield case("no prefix space", "llama", spm, tokenizer_class="LlamaTokenizer", add_prefix_space=False)
    yield case("add_bos_token does not count", "llama", add_bos_token=True, bos_token="<|endoftext|>")
    yield case("nor does its denial", "llama", with_bos, add_bos_token=False)
    yield case("split special tokens", "llama", with_bos, split_special_tokens=True)
    yield case("taken as written", "qwen3", tokenizer_class="Qwen2Tokenizer", trust_remote_code=True)
    own_code = {"AutoTokenizer": ["own.Own", None]}
    for model_type in ("granitemoe", "qwen3_5"):
        yield case("own code unused", model_type, tokenizer_class="GPT2Tokenizer", auto_map=own_code)

    stripping = {"content": "<new>", "lstrip": True, "rstrip": True, "special": True}
    for name in (generic, "Qwen2Tokenizer"):
        named = partial(case, model_type="llama", tokenizer_class=name)
        gapped = listed | {"1900": stripping, "1800": {"content": "<tool>"}}
        yield named(f"{name}, ids with gaps", added_tokens_decoder=gapped, pad_token="<new>")
        yield named(f"{name}, a list that lacks tokens", added_tokens_decoder={})
        yield named(f"{name}, new roles", pad_token="<pad>", bos_token="<s>", tool_token="<tool>")
        yield named(f"{name}, extras", additional_special_tokens=["<new>"], extra_special_tokens={"x_token": "<tool>"})
        yield named(f"{name}, both lists", additional_special_tokens=["<new>"], extra_special_tokens=["<|extra|>"])
        older = {
            "added_tokens.json": {"<tool>": size + 5, "<new>": size + 4},
            "special_tokens_map.json": {"eos_token": stripping, "additional_special_tokens": ["<|extra|>"]},
        }
        yield named(f"{name}, older files", files=older)
        yield named(f"{name}, older files hidden", files=older, added_tokens_decoder=listed)

    yield case("vocab.json", "qwen3", pair, added_tokens_decoder=listed)
    yield case("vocab.json with BOS", "llama", pair, tokenizer_class="GPT2Tokenizer", add_bos_token=True)
    yield case("vocab.json with EOS", "llama", pair, tokenizer_class="Qwen2Tokenizer", add_eos_token=True)

    tool_file = {"additional_chat_templates/tool_use.jinja": TOOL_TEMPLATE}
    yield case("template files", "llama", tool_file | {"chat_template.jinja": "File\r\n" + TEMPLATE})
    several = [{"name": "default", "template": TEMPLATE}, {"name": "tool_use", "template": TOOL_TEMPLATE}]
    yield case("a list of templates", "llama", chat_template=several)
    yield case("a name that is no file's", "llama", chat_template=[*several, {"name": "../x", "template": ""}])
    yield case("a file hides the list", "llama", {"chat_template.jinja": "File" + TEMPLATE}, chat_template=several)
    yield case("the processor's template", "qwen3_5", {"chat_template.json": {"chat_template": "Other"}})
    yield case("more stop tokens", "llama", {"generation_config.json": {"eos_token_id": [size, 7]}})


def write_gguf(path: Path, architecture: str, keys: dict[str, Any]) -> None:
    writer = gguf.GGUFWriter(path, architecture)
    rows = len(keys["tokenizer.ggml.tokens"])
    if architecture == "llama":
        sizes = {"block_count": 1, "embedding_length": WIDTH, "feed_forward_length": WIDTH, "context_length": 4096}
        for key, size in (sizes | {"attention.head_count": 2}).items():
            writer.add_uint32(f"llama.{key}", size)
        writer.add_layer_norm_rms_eps(1e-5)
        writer.add_rope_freq_base(1e4)
        writer.add_tensor("token_embd.weight", noise(rows, WIDTH))
        for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
            writer.add_tensor(f"{name}.weight", noise(WIDTH))
        for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
            writer.add_tensor(f"blk.0.{name}.weight", noise(WIDTH, WIDTH))
    else:
        oracle = gguf.GGUFReader(FIXTURES / "qwen35/gguf/tiny-qwen35-Q8_0.gguf")
        for key, entry in oracle.fields.items():
            if key.startswith("qwen35."):
                writer.add_key_value(key, entry.contents(), entry.types[0], *entry.types[1:])
        for tensor in oracle.tensors:
            if tensor.name in ("token_embd.weight", "output.weight"):
                writer.add_tensor(tensor.name, noise(rows, int(tensor.shape[0])))
            else:
                writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    for key, value in keys.items():
        if value is not None:
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_cpp(model: Path, text: str) -> Reading:
    command = ["llama-tokenize", "-m", str(model), "--ids", "--no-escape", "--stdin"]
    done = subprocess.run(command, input=text.encode(), capture_output=True, check=False)
    log = done.stderr.decode(errors="replace")
    if "unknown pre-tokenizer type" in log:
        raise UnknownRule
    assert done.returncode == 0, log
    return Reading(json.loads(done.stdout), stops={int(id) for id in re.findall(r"EOG token += (\d+)", log)})


def gguf_case(architecture: str, more: dict[str, int], changes: dict[str, Any], sample: str, work: Path) -> Case:
    """`more` are further tokens with their types. In `changes`, a token's id is given by its text."""
    model = byte_level()["model"]
    # No merge makes this one, so only a rule that takes whole words gives it.
    types = dict.fromkeys([*model["vocab"], "Ġreturn"], 1) | dict.fromkeys(ADDED, 3) | {"<think>": 4} | more
    tokens = list(types)
    merges = [" ".join(merge) for merge in model["merges"]]
    keys: dict[str, Any] = {"model": "gpt2", "pre": "qwen2", "tokens": tokens, "token_type": list(types.values())}
    keys |= {"merges": merges + merges[:200], "bos_token_id": ADDED[0], "eos_token_id": ADDED[2]} | changes
    bos, eos = keys["bos_token_id"], keys["eos_token_id"]
    keys |= {key: tokens.index(text) for key, text in keys.items() if key.endswith("_id") and isinstance(text, str)}
    default, tool_use = keys.pop("template", None), keys.pop("tool_template", None)
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    keys |= {"tokenizer.chat_template": default, "tokenizer.chat_template.tool_use": tool_use}
    source = work / "source.gguf"
    write_gguf(source, architecture, keys)

    # llama.cpp has no NFC for BPE, so it is given the text that the model's tokenizer would make.
    normalized = architecture == "qwen35" or changes.get("normalizer.nfc")
    truth = llama_cpp(source, unicodedata.normalize("NFC", sample) if normalized else sample)
    adds_bos = truth.text[0] == tokens.index(bos)
    for template, tools in [(default or tool_use, None), (tool_use or default, TOOLS)] if default or tool_use else []:
        options = {"tools": tools, "add_generation_prompt": True, "bos_token": bos, "eos_token": eos}
        prompt = render_jinja_template([CHAT], chat_template=template, **options)[0][0]
        # As llama.cpp's chat code does, before its tokenizer adds the token again.
        truth.chats.append(llama_cpp(source, prompt.removeprefix(bos) if adds_bos else prompt).text)
    return Case(source, sample, truth, appends_eos=bool(changes.get("add_eos_token")))


def llama_cpp_is_recent() -> bool:
    with tempfile.TemporaryDirectory() as work:
        try:
            gguf_case("llama", {}, {"pre": "inkling2"}, PLAIN, Path(work))
        except UnknownRule:
            return False
    return True


def gguf_cases() -> Iterator[tuple[str, Callable[[Path], Case]]]:
    def case(
        name: str, more: Any = None, architecture: str = "llama", sample: str = PLAIN + MARKS + SPECIAL, **changes: Any
    ) -> tuple[str, Callable[[Path], Case]]:
        return f"{architecture} GGUF, {name}", partial(gguf_case, architecture, more or {}, changes, sample)

    recent = llama_cpp_is_recent()
    for rule in RULES.split():
        if recent or rule not in REVISED:
            marks = MARKS if recent or rule not in REVISED_FOR_MARKS else ""
            yield case(f"rule {rule}", pre=rule, sample=PLAIN + marks + SPECIAL)
    yield case("no rule", pre=None)
    for rule in ("qwen35", "qwen2", "llama3"):
        yield case(f"rule {rule}", architecture="qwen35", pre=rule, template=TEMPLATE)
    nfc: dict[str, Any] = {"normalizer.nfc": True}
    yield case("NFC", **nfc)
    yield case("no token types", {"<fim_pad>": 1, "<PRE>": 1}, token_type=None, template=TEMPLATE)
    yield case(
        "every token type", {"<new>": 2, "<tool>": 4, "<pad>": 5, "[PAD9]": 5, "<s>": 6, "  ": 4, "<｜é▁x｜>": 3}
    )
    endings = "</s> <|eot_id|> <|eom_id|> <|end|> <end_of_turn> <EOT> <fim_pad> <reponame> <|file_sep|> <PRE>".split()
    yield case("endings by their text", dict.fromkeys(endings, 1))
    yield case("Harmony", dict.fromkeys(["<|end|>", "<|return|>", "<|call|>"], 3))
    yield case(
        "stated endings", {"<new>": 3, "<tool>": 1, "<fim_pad>": 1}, eot_token_id="<new>", fim_pad_token_id="<tool>"
    )
    yield case("ordinary tokens with roles", {"<pad>": 1, "<s>": 1}, padding_token_id="<pad>", bos_token_id="<s>")
    yield case("an ordinary end token", {"<new>": 1}, eos_token_id="<new>", template=TEMPLATE)
    yield case("an id out of range", padding_token_id=2**32 - 1)
    yield case("BOS denied", pre="llama3", add_bos_token=False, template=TEMPLATE)
    yield case("BOS and EOS", add_bos_token=True, add_eos_token=True)
    yield case("BOS in the template", add_bos_token=True, template="{{ bos_token }}" + TEMPLATE)
    yield case("BOS not in the template", add_bos_token=True, template="  " + TEMPLATE + "\n")
    yield case("BOS later in the template", add_bos_token=True, template=TEMPLATE + "<|endoftext|>\n")
    yield case("BOS spelt in the template", add_bos_token=True, bos_token_id="<|im_start|>", template=TEMPLATE)
    yield case("a tool template", template=TEMPLATE, tool_template=TOOL_TEMPLATE)
    yield case("only a tool template", tool_template=TOOL_TEMPLATE)


def quantloom(*arguments: object) -> None:
    done = subprocess.run([sys.argv[1], *map(str, arguments)], capture_output=True, text=True, check=False)
    assert done.returncode == 0, (done.stderr or done.stdout).strip()


def scored_by_us(case: Case, build: Path, work: Path) -> Reading:
    prompts: list[dict[str, Any]] = [{"text": case.sample}, {"messages": CHAT}, {"messages": CHAT, "tools": TOOLS}]
    common = {"language": "en", "split": "heldout", "target": [1]}
    cases = [{"id": str(number)} | common | prompt for number, prompt in enumerate(prompts)]
    suite, receipt = work / "suite.json", work / "receipt.json"
    suite.write_text(json.dumps({"version": 1, "cases": cases[: 1 + len(case.truth.chats)]}))
    quantloom("score", case.source, build, "--suite", suite, "--receipt", receipt, "--no-gates")
    scored = json.loads(receipt.read_text())["cases"]
    text, *chats = [entry["tokens"][: entry["scored"]["start"] + 1] for entry in scored]
    return Reading(text + case.truth.text[-1:] if case.appends_eos else text, chats, case.truth.stops)


def compare(reader: str, found: Reading, truth: Reading) -> None:
    names = ["text", "chat", "chat with tools"]
    for name, ours, theirs in zip(names, [found.text, *found.chats], [truth.text, *truth.chats], strict=False):
        at = next((at for at, pair in enumerate(zip(ours + [-1], theirs + [-2])) if pair[0] != pair[1]))
        assert ours == theirs, f"{reader}: {name} has {ours[at : at + 5]} at token {at}, not {theirs[at : at + 5]}"
    assert found.stops == truth.stops, f"{reader}: stops at {sorted(found.stops)}, not {sorted(truth.stops)}"


def check(case: Case, work: Path) -> None:
    build = work / "build"
    quantloom("convert", case.source, "-o", build, "--bits", 8, "--method", "stock", "--no-mtp")
    tokenizer = load_tokenizer(build, eos_token_ids=load_config(build).get("eos_token_id"))
    in_mlx = read_with(tokenizer, case.sample, chats=bool(case.truth.chats))
    in_mlx.stops = set(tokenizer.eos_token_ids)
    compare("mlx-lm", in_mlx, case.truth)
    compare("quantloom", scored_by_us(case, build, work), case.truth)


def main() -> None:
    transformers.logging.set_verbosity_error()
    word = sys.argv[2] if len(sys.argv) > 2 else ""
    passed, failed, unknown = 0, 0, []
    for name, make in (entry for entry in (*folder_cases(), *gguf_cases()) if word in entry[0]):
        with tempfile.TemporaryDirectory() as work:
            try:
                check(make(Path(work)), Path(work))
                passed += 1
            except UnknownRule:
                unknown.append(name.split()[-1])
            except Exception as error:
                failed += 1
                print(f"FAILED {name}: {error!r}", flush=True)
    if unknown:
        print(f"not checked, since this llama.cpp lacks them: {', '.join(unknown)}")
    print(f"tokens: {passed} cases agree, {failed} differ")
    sys.exit(1 if failed or not passed else 0)


if __name__ == "__main__":
    main()
