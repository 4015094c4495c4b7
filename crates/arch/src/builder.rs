//! The parts that architectures share. An architecture's file names the parts and their order.

use serde_json::Value;

use crate::fields::Fields;
use crate::settings::head_dim;
use crate::tensor::{Form, Joined, Order};
use crate::{Attention, Block, Branch, Core, Error, Gate, Model, Role, Rope, Router, Scoring, Tensor, TensorId};

const MAX_EXPERTS: usize = 4096;

pub(crate) struct Builder<'a> {
    /// The text model's settled fields.
    pub config: Fields<'a>,
    pub model: Model,
    /// How this architecture stores the norms made by [`norm`](Self::norm).
    pub norm_form: Form,
    tied: bool,
    scope: Scope,
}

/// The prefixes of the tensors being added.
#[derive(Default)]
struct Scope {
    gguf: String,
    hf: String,
    mlx: String,
    layer: Option<usize>,
    mtp: bool,
}

/// Where Hugging Face and MLX keep a part of the model.
#[derive(Clone, Copy)]
pub(crate) struct Prefix {
    pub hf: &'static str,
    pub mlx: &'static str,
}

impl Prefix {
    pub const MODEL: Self = Self { hf: "model.", mlx: "model." };
    pub const NONE: Self = Self { hf: "", mlx: "" };
}

/// The Hugging Face names of a stack of experts, within a layer.
pub(crate) struct ExpertNames {
    pub module: &'static str,
    pub router: &'static str,
    pub fused_gate_up: &'static str,
    pub fused_down: &'static str,
}

impl ExpertNames {
    pub const MLP: Self =
        Self { module: "mlp", router: "gate", fused_gate_up: "experts.gate_up_proj", fused_down: "experts.down_proj" };
}

impl<'a> Builder<'a> {
    pub fn new(model_type: &'static str, fields: &'a Value) -> Result<Self, Error> {
        let config = Fields::new(fields);
        let model = Model {
            model_type,
            hidden: config.size("hidden_size")?,
            vocabulary: config.size("vocab_size")?,
            layers: config.size("num_hidden_layers")?,
            epsilon: config.real("rms_norm_eps")? as f32,
            embedding_scale: 1.0,
            residual_scale: 1.0,
            logit_scale: 1.0,
            ..Model::default()
        };
        let tied = config.flag_or("tie_word_embeddings", false)?;
        Ok(Self { config, model, norm_form: Form::Plain, tied, scope: Scope::default() })
    }

    fn enter(&mut self, prefix: Prefix, path: &str, layer: Option<usize>) {
        let gguf = layer.map(|layer| format!("blk.{layer}.")).unwrap_or_default();
        let hf = format!("{}{path}", prefix.hf);
        let mlx = format!("{}{path}", prefix.mlx);
        self.scope = Scope { gguf, hf, mlx, layer, mtp: false };
    }

    /// What follows belongs to the MTP head, which GGUF numbers as one more block.
    pub fn enter_mtp(&mut self, prefix: Prefix, path: &str) {
        self.enter(prefix, path, Some(self.model.layers));
        self.scope.mtp = true;
    }

    /// The embedding, `layer` for each layer, the final norm and the head.
    pub fn trunk(
        &mut self,
        body: Prefix,
        head: Prefix,
        mut layer: impl FnMut(&mut Self, usize) -> Result<[Block; 2], Error>,
    ) -> Result<(), Error> {
        let Model { vocabulary, hidden, .. } = self.model;
        self.enter(body, "", None);
        let role = if self.tied { Role::Head } else { Role::Embedding };
        self.model.embedding = self.matrix("token_embd", "embed_tokens", role, vocabulary, hidden).id;
        for index in 0..self.model.layers {
            self.enter(body, &format!("layers.{index}."), Some(index));
            let blocks = layer(self, index)?;
            self.model.blocks.extend(blocks);
        }
        self.enter(body, "", None);
        self.model.final_norm = self.norm("output_norm", "norm");
        self.enter(head, "", None);
        self.model.head = match self.tied {
            true => self.model.embedding,
            false => self.matrix("output", "lm_head", Role::Head, vocabulary, hidden).id,
        };
        Ok(())
    }

    /// A tensor whose names are complete as given.
    pub fn tensor(&mut self, gguf: &str, name: &str, role: Role, shape: &[usize]) -> &mut Tensor {
        let scope = &self.scope;
        self.model.tensors.push_mut(Tensor {
            id: self.model.tensors.len(),
            name: format!("{}{name}", scope.mlx),
            gguf_name: format!("{}{gguf}", scope.gguf),
            shape: shape.to_vec(),
            role,
            layer: scope.layer,
            mtp: scope.mtp,
            keep_f32: false,
            bias: None,
            hf_name: format!("{}{name}", scope.hf),
            form: Form::Plain,
            gguf_rows: Order::Same,
            gguf_columns: Order::Same,
            gguf_joined: None,
            hf_joined: None,
            hf_per_expert: None,
        })
    }

    pub fn hf_name(&self, name: &str) -> String {
        format!("{}{name}", self.scope.hf)
    }

    pub fn weight(&mut self, gguf: &str, module: &str, role: Role, shape: &[usize]) -> &mut Tensor {
        self.tensor(&format!("{gguf}.weight"), &format!("{module}.weight"), role, shape)
    }

    pub fn matrix(&mut self, gguf: &str, module: &str, role: Role, rows: usize, columns: usize) -> &mut Tensor {
        self.weight(gguf, module, role, &[rows, columns])
    }

    fn norm_of_width(&mut self, gguf: &str, module: &str, width: usize) -> TensorId {
        let form = self.norm_form;
        let norm = self.weight(gguf, module, Role::Small, &[width]);
        norm.form = form;
        norm.id
    }

    pub fn norm(&mut self, gguf: &str, module: &str) -> TensorId {
        self.norm_of_width(gguf, module, self.model.hidden)
    }

    /// Records that a GGUF may hold `parts` one above the other, as `name`.
    pub fn may_join(&mut self, name: &str, parts: &[TensorId]) {
        let name = format!("{}{name}.weight", self.scope.gguf);
        let rows = parts.iter().map(|&part| self.model[part].outputs()).sum();
        let mut first = 0;
        for &part in parts {
            self.model.tensors[part].gguf_joined = Some(Joined { name: name.clone(), first, rows });
            first += self.model[part].outputs();
        }
    }

    /// Gives each projection of `branch` a bias, if the config's flag `key` says so.
    pub fn biases_if(&mut self, key: &str, branch: &Branch) -> Result<(), Error> {
        if !self.config.flag_or(key, false)? {
            return Ok(());
        }
        for &id in branch.inputs.iter().chain([&branch.output]) {
            let weight = self.model[id].clone();
            let local = |name: &str, prefix: &str| name[prefix.len()..].replace(".weight", ".bias");
            let gguf = local(&weight.gguf_name, &self.scope.gguf);
            let name = local(&weight.name, &self.scope.mlx);
            let bias = self.tensor(&gguf, &name, Role::Small, &[weight.rows()]);
            bias.gguf_columns = weight.gguf_rows;
            bias.form = Form::Bias;
            self.model.tensors[id].bias = Some(bias.id);
        }
        Ok(())
    }

    /// Plain attention with RoPE, as the config states it.
    pub fn attention_settings(&self) -> Result<Attention, Error> {
        let config = self.config;
        let heads = config.size("num_attention_heads")?;
        let kv_heads = config.size("num_key_value_heads")?;
        config.require(heads.is_multiple_of(kv_heads), "num_key_value_heads", "must divide num_attention_heads")?;
        let head_dim = head_dim(config)?;
        let rope = Some(Rope::from_config(config, head_dim)?);
        let scale = (head_dim as f32).powf(-0.5);
        Ok(Attention { heads, kv_heads, head_dim, scale, rope, window: None, qk_norms: None, gated: false })
    }

    pub fn with_qk_norms(&mut self, attention: &Attention) -> Attention {
        let mut norm =
            |x| self.norm_of_width(&format!("attn_{x}_norm"), &format!("self_attn.{x}_norm"), attention.head_dim);
        Attention { qk_norms: Some([norm("q"), norm("k")]), ..attention.clone() }
    }

    /// `interleaved` says that GGUF interleaves the rotary halves of q and k.
    pub fn attention(&mut self, attention: Attention, interleaved: bool) -> Result<Branch, Error> {
        let hidden = self.model.hidden;
        let width = attention.heads * attention.head_dim;
        let kv_width = attention.kv_heads * attention.head_dim;
        let q_rows = if attention.gated { 2 * width } else { width };
        let inputs = [("q", Role::AttnQ, q_rows), ("k", Role::AttnK, kv_width), ("v", Role::AttnV, kv_width)].map(
            |(x, role, rows)| {
                let matrix = self.matrix(&format!("attn_{x}"), &format!("self_attn.{x}_proj"), role, rows, hidden);
                if interleaved && role != Role::AttnV {
                    matrix.gguf_rows = Order::Rotary(attention.head_dim);
                }
                matrix.id
            },
        );
        self.may_join("attn_qkv", &inputs);
        let output = self.matrix("attn_output", "self_attn.o_proj", Role::AttnOut, hidden, width).id;
        let branch = Branch { inputs: inputs.to_vec(), core: Core::Attention(attention), output, gate: Gate::Open };
        self.biases_if("attention_bias", &branch)?;
        Ok(branch)
    }

    /// Gate, up and down under `module`, with `stack` as their leading dimensions.
    fn swiglu(&mut self, suffix: &str, module: &str, roles: [Role; 3], stack: &[usize], width: usize) -> Branch {
        let hidden = self.model.hidden;
        let mut add = |x: &str, role, matrix: [usize; 2]| {
            self.weight(&format!("ffn_{x}{suffix}"), &format!("{module}.{x}_proj"), role, &[stack, &matrix].concat()).id
        };
        let inputs = vec![add("gate", roles[0], [width, hidden]), add("up", roles[1], [width, hidden])];
        Branch { inputs, core: Core::Swiglu, output: add("down", roles[2], [hidden, width]), gate: Gate::Open }
    }

    pub fn mlp(&mut self) -> Result<Branch, Error> {
        let width = self.config.size("intermediate_size")?;
        Ok(self.swiglu("", "mlp", [Role::MlpGate, Role::MlpUp, Role::MlpDown], &[], width))
    }

    pub fn shared_expert(&mut self, module: &str) -> Result<Branch, Error> {
        let width = self.config.size("shared_expert_intermediate_size")?;
        Ok(self.swiglu("_shexp", module, [Role::SharedGate, Role::SharedUp, Role::SharedDown], &[], width))
    }

    /// A router and its experts. `count_key` and `width_key` are the config's names for their number and width.
    pub fn experts(
        &mut self,
        names: &ExpertNames,
        [count_key, width_key]: [&str; 2],
        scoring: Scoring,
        bias: Option<TensorId>,
    ) -> Result<Branch, Error> {
        let config = self.config;
        let count = config.size(count_key)?;
        let width = config.size(width_key)?;
        let top_k = config.size("num_experts_per_tok")?;
        config.require(count <= MAX_EXPERTS, count_key, "passes the limit of 4096")?;
        config.require(top_k <= count, "num_experts_per_tok", "is more than there are experts")?;
        let module = names.module;
        let router = format!("{module}.{}", names.router);
        let tensor = self.matrix("ffn_gate_inp", &router, Role::Router, count, self.model.hidden).id;
        let roles = [Role::ExpertGate, Role::ExpertUp, Role::ExpertDown];
        let branch = self.swiglu("_exps", &format!("{module}.switch_mlp"), roles, &[count], width);
        self.may_join("ffn_gate_up_exps", &branch.inputs);
        let parts = [
            ("gate", branch.inputs[0], names.fused_gate_up, 0, 2 * width),
            ("up", branch.inputs[1], names.fused_gate_up, width, 2 * width),
            ("down", branch.output, names.fused_down, 0, self.model.hidden),
        ];
        for (x, id, fused, first, rows) in parts {
            let name = self.hf_name(&format!("{module}.{fused}"));
            let before = self.hf_name(&format!("{module}.experts."));
            self.model.tensors[id].hf_joined = Some(Joined { name, first, rows });
            self.model.tensors[id].hf_per_expert = Some((before, format!(".{x}_proj.weight")));
        }
        Ok(Branch { gate: Gate::Routed(Router { tensor, bias, top_k, scoring }), ..branch })
    }

    /// Each layer's attention window, from `layer_types`.
    pub fn window(&self, layer: usize) -> Result<Option<usize>, Error> {
        let Some(types) = self.config.get("layer_types") else { return Ok(None) };
        match types.get(layer).and_then(Value::as_str) {
            Some("full_attention") => Ok(None),
            Some("sliding_attention") => self.config.size("sliding_window").map(Some),
            _ => Err(self.config.error("layer_types", format!("does not name a kind of attention for layer {layer}"))),
        }
    }
}
