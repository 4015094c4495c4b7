//! How llama.cpp cuts a text into words. A GGUF stores only the rule's name, in `tokenizer.ggml.pre`.
//!
//! Where llama.cpp approximates a model's own pattern, the pattern here is that approximation.

use crate::tokenizer::steps::{DIGIT, GPT2, QWEN2, QWEN35};

pub(super) struct Rule {
    names: &'static [&'static str],
    /// Each cuts the pieces that the one before it left.
    pub patterns: &'static [&'static str],
    /// A word that is a token is taken whole.
    pub ignore_merges: bool,
    /// Whether a text starts with BOS, if the file does not say.
    pub adds_bos: bool,
}

impl Rule {
    pub fn named(name: &str) -> Option<&'static Self> {
        RULES.iter().find(|rule| rule.names.contains(&name))
    }

    const fn new(names: &'static [&'static str], patterns: &'static [&'static str]) -> Self {
        Self { names, patterns, ignore_merges: false, adds_bos: false }
    }

    const fn whole_words(self) -> Self {
        Self { ignore_merges: true, ..self }
    }

    const fn with_bos(self) -> Self {
        Self { adds_bos: true, ..self }
    }
}

/// A pattern from its alternatives, the first that matches winning, and from the fragments that several share.
macro_rules! pattern {
    (@part contraction) => { "(?i:'s|'t|'re|'ve|'m|'ll|'d)" };
    (@part lead) => { r"[^\r\n\p{L}\p{N}]?" };
    // llama.cpp knows the case of ASCII letters only. Any other letter is of both cases.
    (@part upper) => { r"[[\p{L}\p{M}]&&[^a-z]]" };
    (@part lower) => { r"[[\p{L}\p{M}]&&[^A-Z]]" };
    (@part signs) => { r" ?[^\s\p{L}\p{N}]+" };
    (@part spaces) => { r"\s*[\r\n]+|\s+(?!\S)|\s+" };
    (@part $text:literal) => { $text };
    ([$($first:tt)+] $(| [$($part:tt)+])*) => {
        concat!($(pattern!(@part $first),)+ $("|", $(pattern!(@part $part),)+)*)
    };
}

const LLAMA3: &str = pattern!([contraction] | [lead r"\p{L}+"] | [r"\p{N}{1,3}"] | [signs r"[\r\n]*"] | [spaces]);
const MINICPM5: &str = pattern!([contraction] | [lead r"\p{L}+"] | [r"\p{N}+"] | [signs r"[\r\n]*"] | [spaces]);
const SEED_CODER: &str = pattern!([contraction] | [lead r"\p{L}+"] | [r"\p{N}"] | [signs] | [spaces]);
const UFAKZEKA: &str = pattern!([lead r"\p{L}+"] | [r"\p{N}"] | [signs r"[\r\n]*"] | [spaces]);
const K2_HORIZON: &str = pattern!(
    [contraction] | [lead r"[\p{L}\p{M}\x{200C}\x{200D}]+"] | [r"\p{N}{1,3}"] | [signs r"[\r\n]*"] | [spaces]
);
const EXAONE_MOE: &str = pattern!(
    [contraction] | [lead r"\p{L}\p{M}*(?: ?\p{L}\p{M}*)*"] | [r"\p{N}"] | [signs r"[\r\n/]?"] | [spaces]
);
const TEKKEN: &str = pattern!(
    [lead upper "*" lower "+"] | [lead upper "+" lower "*"] | [r"\p{N}"] | [signs r"[\r\n/]*"] | [spaces]
);
const TEKKEN_NUM3: &str = pattern!(
    [lead upper "*" lower "+"] | [lead upper "+" lower "*"]
        | [r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))"] | [signs r"[\r\n/]*"] | [spaces]
);
const GPT4O: &str = pattern!(
    [lead upper "*" lower "+" contraction "?"] | [lead upper "+" lower "*" contraction "?"]
        | [r"\p{N}{1,3}"] | [signs r"[\r\n/]*"] | [spaces]
);
const YOUTU: &str = pattern!([lead r"[\p{L}\p{M}]+" contraction "?"] | [r"\p{N}"] | [signs r"[\r\n/]*"] | [spaces]);
const YOUTU_SCRIPTS: &str = "[가-힣ㄱ-ㆎ]+|[！…“”‘’—：；，、-〿︰-﹏]+|[ㄅ-ㄯ]+|[一-龥぀-ゟ゠-ヿ]+";
const DEEPSEEK3: &str = pattern!(
    [r"[!-/:-@\[-`{-~][A-Za-z]+"] | [r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"] | [r" ?[\p{P}\p{S}]+[\r\n]*"] | [spaces]
);
const HAN_AND_KANA: &str = "[一-龥぀-ゟ゠-ヿ]+";
/// DeepSeek's ranges for East Asian text, which take in all from U+0800.
const DEEPSEEK_SCRIPTS: &str = r"[[\x{800}-\x{9FA5}\x{AC00}-\x{D7FF}]&&\S]+";
/// Letters that have case, less those that DeepSeek's list lacks.
const DEEPSEEK_WORD: &str = concat!(
    r"\s?[[\p{Lu}\p{Ll}\p{Lt}\x{295}]&&[^\x{560}-\x{588}\x{10C7}-\x{10FF}\x{1C80}-\x{1C8A}\x{2D00}-\x{2D2D}",
    r"\x{A790}-\x{AB68}\x{10570}-\x{105BC}\x{10D50}-\x{10D85}\x{16E40}-\x{1DF2A}]]+"
);
const DEEPSEEK_SIGNS: &str = r"\s?[!-/:-~！-／：-～‘-‟、。]+";
const BLOOM: &str = r" ?[^(\s|.,!?…。，、।۔،)]+";
const THREE_DIGITS: &str = "[0-9][0-9][0-9]";

static RULES: [Rule; 30] = [
    Rule::new(&["default"], &[r"[\p{P}$+<=>^~|]+", GPT2, r"\p{N}+", THREE_DIGITS]),
    Rule::new(&["falcon"], &[r"[\p{P}$+<=>^~|`]+", GPT2, THREE_DIGITS]),
    Rule::new(&["gpt-2", "phi-2", "gigachat", "a.x-4.0", "mellum", "exaone4", "mpt", "olmo", "jais"], &[GPT2]),
    Rule::new(&["trillion", "granite-docling"], &[GPT2]),
    Rule::new(&["smollm", "refact", "starcoder", "command-r", "codeshell", "exaone"], &[DIGIT, GPT2]),
    Rule::new(&["minerva-7b", "mellum2"], &[DIGIT, GPT2]),
    Rule::new(&["llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1"], &[LLAMA3]).whole_words().with_bos(),
    Rule::new(&["midm-2.0", "lfm2", "jina-v5-nano"], &[LLAMA3]).whole_words().with_bos(),
    Rule::new(&["smaug-bpe", "dbrx", "chatglm-bpe"], &[LLAMA3]),
    Rule::new(&["glm4", "glm5"], &[LLAMA3]).whole_words(),
    Rule::new(&["qwen2", "deepseek-r1-qwen", "kormo", "f2llmv2", "domyn-edge", "megrez", "stablelm2"], &[QWEN2]),
    Rule::new(&["hunyuan", "solar-open", "grok-2", "bailingmoe", "bailingmoe2", "llada-moe"], &[QWEN2]),
    Rule::new(&["qwen35"], &[QWEN35]),
    Rule::new(&["laguna"], &[r"\n+", QWEN2]),
    Rule::new(&["seed-coder"], &[SEED_CODER]),
    Rule::new(&["ufakzeka"], &[UFAKZEKA]),
    Rule::new(&["k2-horizon"], &[K2_HORIZON]),
    Rule::new(&["exaone-moe"], &[EXAONE_MOE]),
    Rule::new(&["minicpm5"], &[r"\p{N}{1,3}", MINICPM5]).whole_words(),
    Rule::new(&["tekken", "pixtral"], &[TEKKEN]).whole_words().with_bos(),
    Rule::new(&["tekken-num3"], &[TEKKEN_NUM3]).whole_words().with_bos(),
    Rule::new(&["gpt-4o", "llama4", "kanana2", "talkie", "minimax-m2"], &[GPT4O]),
    Rule::new(&["inkling2", "granite-embed-multi-97m"], &[GPT4O]).whole_words(),
    Rule::new(&["youtu"], &[YOUTU_SCRIPTS, YOUTU]).whole_words(),
    Rule::new(&["deepseek-llm"], &[r"[\r\n]", DEEPSEEK_WORD, DEEPSEEK_SIGNS, r"\s+\z", DEEPSEEK_SCRIPTS, r"\p{N}+"]),
    Rule::new(&["deepseek-coder"], &[r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", DEEPSEEK_SCRIPTS, DIGIT]),
    Rule::new(&["deepseek-v3", "hunyuan-dense", "hy_v4", "joyai-llm"], &[r"\p{N}{1,3}", HAN_AND_KANA, DEEPSEEK3]),
    Rule::new(&["poro-chat", "bloom", "gpt3-finnish"], &[BLOOM]),
    Rule::new(&["viking"], &[BLOOM, DIGIT]),
    Rule::new(&["zonos3"], &[r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)"]),
];
