//! A GGUF's tokens and merges, and the roles that llama.cpp gives to tokens by their text.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use serde_json::Value;

use crate::Error;
use crate::fields::Fields;
use crate::tokenizer::added::AddedToken;
use crate::tokenizer::stops::distinct;

/// Tokens that end generation, whatever their type.
const ENDINGS: [&str; 24] = [
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|ifm|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "<|calls|>",
    "<|flush|>",
    "<|tool_response>",
    "<turn|>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<｜end▁of▁sentence｜>",
    "</s>",
    "<eos>",
    "<EOT>",
    "_<EOT>",
    "[EOT]",
    "[EOS]",
    "[e~[",
];

/// A mark for filling in code: the keys that give its id, or else the texts that it goes by.
struct Infill {
    keys: &'static [&'static str],
    texts: &'static str,
    ends: bool,
}

const INFILL: [Infill; 6] = [
    Infill {
        keys: &["prefix", "fim_pre"],
        texts: "<|fim_prefix|> <fim-prefix> <fim_prefix> <｜fim▁begin｜> <PRE> ▁<PRE> <|code_prefix|> <|prefix|>",
        ends: false,
    },
    Infill {
        keys: &["suffix", "fim_suf"],
        texts: "<|fim_suffix|> <fim-suffix> <fim_suffix> <｜fim▁hole｜> <SUF> ▁<SUF> <|code_suffix|> <|suffix|>",
        ends: false,
    },
    Infill {
        keys: &["middle", "fim_mid"],
        texts: "<|fim_middle|> <fim-middle> <fim_middle> <｜fim▁end｜> <MID> ▁<MID> <|code_middle|> <|middle|>",
        ends: false,
    },
    Infill { keys: &["fim_pad"], texts: "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]", ends: true },
    Infill { keys: &["fim_rep"], texts: "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>", ends: true },
    Infill { keys: &["fim_sep"], texts: "<|file_sep|>", ends: true },
];

/// The marks of the Harmony chat format, which are shown in a reply.
const HARMONY: [&str; 4] = ["<|channel|>", "<|message|>", "<|start|>", "<|constrain|>"];

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// Made by merges.
    Ordinary,
    /// Found whole in a text, and hidden in a reply.
    Control,
    /// Found whole in a text, and shown.
    UserDefined,
    /// It only fills a row of the embedding, or repeats an earlier token.
    Filler,
}

impl Kind {
    fn of(text: &str, token_type: Option<&Value>) -> Self {
        match token_type.and_then(Value::as_u64) {
            _ if text.is_empty() => Self::Filler,
            Some(2 | 3) => Self::Control,
            Some(4) => Self::UserDefined,
            // Merges can still make an unused token, but none makes the converter's `[PAD123]`.
            Some(5) if text.len() > "[PAD]".len() && text.starts_with("[PAD") => Self::Filler,
            _ => Self::Ordinary,
        }
    }
}

pub(super) struct Vocabulary<'a> {
    keys: Fields<'a>,
    texts: Vec<&'a str>,
    kinds: Vec<Kind>,
    ids: HashMap<&'a str, usize>,
    /// Every token that ends generation, those that the file states first.
    pub endings: Vec<u64>,
}

impl<'a> Vocabulary<'a> {
    pub fn read(keys: Fields<'a>) -> Result<Self, Error> {
        let tokens = keys.list("tokens")?;
        let types = if keys.get("token_type").is_some() { Some(keys.list("token_type")?) } else { None };
        let typed = types.is_none_or(|types| types.len() >= tokens.len());
        keys.require(typed, "token_type", "must have one entry per token")?;

        let ids = HashMap::with_capacity(tokens.len());
        let mut vocabulary = Self { keys, texts: Vec::new(), kinds: Vec::new(), ids, endings: Vec::new() };
        for (id, token) in tokens.iter().enumerate() {
            let text = token.as_str().ok_or_else(|| keys.error("tokens", format!("has no string at index {id}")))?;
            let kind = Kind::of(text, types.map(|types| &types[id]));
            let kept = kind != Kind::Filler && *vocabulary.ids.entry(text).or_insert(id) == id;
            vocabulary.texts.push(text);
            vocabulary.kinds.push(if kept { kind } else { Kind::Filler });
        }
        vocabulary.assign_roles();
        Ok(vocabulary)
    }

    /// The id in `ROLE_token_id`. llama.cpp passes over one that is out of range.
    pub fn stated(&self, role: &str) -> Option<usize> {
        let id = self.keys.get(&format!("{role}_token_id"))?.as_u64()?;
        usize::try_from(id).ok().filter(|&id| id < self.texts.len())
    }

    pub fn text(&self, id: usize) -> &'a str {
        self.texts[id]
    }

    /// Whether the token is found whole in a text.
    pub fn is_whole(&self, id: usize) -> bool {
        matches!(self.kinds[id], Kind::Control | Kind::UserDefined)
    }

    pub fn make_whole(&mut self, id: usize) {
        if self.kinds[id] == Kind::Ordinary {
            self.kinds[id] = Kind::Control;
        }
    }

    fn id(&self, text: &str) -> Option<usize> {
        self.ids.get(text).copied()
    }

    fn assign_roles(&mut self) {
        let mut found = BTreeSet::from_iter(ENDINGS.iter().filter_map(|text| self.id(text)));
        found.iter().for_each(|&id| self.make_whole(id));
        for mark in INFILL {
            let stated = mark.keys.iter().find_map(|role| self.stated(role));
            let named = mark.texts.split(' ').find_map(|text| self.id(text));
            if let (None, Some(id)) = (stated, named) {
                self.make_whole(id);
            }
            found.extend(stated.or(named).filter(|_| mark.ends));
        }
        for text in HARMONY {
            self.set_kind(text, Kind::UserDefined);
        }
        let stated = ["eos", "eot", "eom"].into_iter().filter_map(|role| self.stated(role));
        self.endings = distinct(stated.chain(found).map(|id| id as u64));

        let has = |text| self.ids.contains_key(text);
        // In these formats `<|end|>` closes a part of the reply, and `</s>` is a tag like any other.
        let replies_in_parts = (has("<|call|>") || has("<|calls|>")) && (has("<|return|>") || has("<|flush|>"));
        let has_plain_tags = has("<|tool_response>") || has("<rfl:parameter name=\"");
        if replies_in_parts {
            self.end_nothing("<|end|>", Kind::UserDefined);
        }
        if has_plain_tags {
            self.end_nothing("</s>", Kind::Ordinary);
        }
    }

    fn set_kind(&mut self, text: &str, kind: Kind) {
        if let Some(id) = self.id(text) {
            self.kinds[id] = kind;
        }
    }

    fn end_nothing(&mut self, text: &str, kind: Kind) {
        self.set_kind(text, kind);
        self.endings.retain(|&id| self.texts[id as usize] != text);
    }

    pub fn added_tokens(&self) -> BTreeMap<u64, AddedToken> {
        let token =
            |id: usize| AddedToken { special: self.kinds[id] == Kind::Control, ..AddedToken::special(self.texts[id]) };
        (0..self.texts.len()).filter(|&id| self.is_whole(id)).map(|id| (id as u64, token(id))).collect()
    }

    /// The JSON object of every token's id. Added tokens are in it too, which is what fixes their ids.
    pub fn to_json(&self) -> Result<String, Error> {
        let kept = self.texts.iter().zip(0usize..).filter(|&(_, id)| self.kinds[id] != Kind::Filler);
        let unwritable = |error: serde_json::Error| self.keys.error("tokens", error.to_string());
        let mut json = vec![b'{'];
        for (text, id) in kept {
            if json.len() > 1 {
                json.push(b',');
            }
            serde_json::to_writer(&mut json, text).map_err(unwritable)?;
            json.push(b':');
            serde_json::to_writer(&mut json, &id).map_err(unwritable)?;
        }
        json.push(b'}');
        String::from_utf8(json).map_err(|error| self.keys.error("tokens", error.to_string()))
    }

    /// The JSON list of the merges that can apply. `tokenizers` would refuse the others, and of two equal ones it would
    /// heed the last, where llama.cpp heeds the first.
    pub fn merges_to_json(&self) -> Result<String, Error> {
        let merges = self.keys.list("merges")?;
        let mut seen = Splits { first: vec![None; self.texts.len()], others: HashSet::new() };
        let mut next = 0;
        let mut kept = Vec::with_capacity(merges.len());
        let mut joined = String::new();
        for (index, merge) in merges.iter().enumerate() {
            let refusal = |cause: &str| self.keys.error("merges", format!("has {merge:.60} at index {index}, {cause}"));
            let merge = merge.as_str().ok_or_else(|| refusal("which is no string"))?;
            let (left, right) = merge.split_once(' ').ok_or_else(|| refusal("which is not two parts and a space"))?;
            if right.contains(' ') || self.id(left).is_none() || self.id(right).is_none() {
                continue;
            }
            joined.clear();
            joined.extend([left, right]);
            // Merges mostly make the tokens in their order, which spares a look-up.
            let in_order = self.texts.get(next) == Some(&joined.as_str()) && self.kinds[next] != Kind::Filler;
            let made = if in_order { Some(next) } else { self.id(&joined) };
            let made = made.ok_or_else(|| refusal("which makes a token that is not in the vocabulary"))?;
            next = made + 1;
            if seen.insert(made, left.len()) {
                kept.push(merge);
            }
        }
        serde_json::to_string(&kept).map_err(|error| self.keys.error("merges", error.to_string()))
    }
}

/// A set of merges, each as the token that it makes and the length of its left part. Most tokens have only one.
struct Splits {
    first: Vec<Option<usize>>,
    others: HashSet<(usize, usize)>,
}

impl Splits {
    /// Whether the merge is new.
    fn insert(&mut self, token: usize, left: usize) -> bool {
        match self.first[token] {
            None => self.first[token].replace(left).is_none(),
            Some(first) => first != left && self.others.insert((token, left)),
        }
    }
}
