//! The parts that architectures share. An architecture's file names the parts and their order.

use serde_json::Value;

use crate::fields::Fields;
use crate::tensor::{Form, Joined, Order};
use crate::{Block, Branch, Error, Model, Role, Tensor, TensorId};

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

    pub fn norm_of_width(&mut self, gguf: &str, module: &str, width: usize) -> TensorId {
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
}
