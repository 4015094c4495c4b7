use std::ops::Range;

macro_rules! roles {
    ($($(#[$doc:meta])* $role:ident = $name:literal,)*) => {
        /// What a tensor does, in terms that hold across architectures.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[non_exhaustive]
        pub enum Role {
            $($(#[$doc])* $role,)*
        }

        impl Role {
            /// Every role.
            pub const ALL: &[Self] = &[$(Self::$role),*];

            /// The name that policies and plans use.
            pub fn name(self) -> &'static str {
                match self { $(Self::$role => $name),* }
            }
        }
    };
}

roles! {
    /// The token embedding. When it is tied to the head, its role is [`Head`](Self::Head).
    Embedding = "embedding",
    /// The projection to logits.
    Head = "head",
    /// Attention queries, with their gate where there is one.
    AttnQ = "attn_q",
    /// Attention keys.
    AttnK = "attn_k",
    /// Attention values.
    AttnV = "attn_v",
    /// Attention's output projection.
    AttnOut = "attn_out",
    /// A delta net's queries, keys and values.
    SsmQkv = "ssm_qkv",
    /// A delta net's output gate.
    SsmGate = "ssm_gate",
    /// A delta net's decay and write strength, one row per head.
    SsmRate = "ssm_rate",
    /// A delta net's output projection.
    SsmOut = "ssm_out",
    /// A dense MLP's gate.
    MlpGate = "mlp_gate",
    /// A dense MLP's up projection.
    MlpUp = "mlp_up",
    /// A dense MLP's down projection.
    MlpDown = "mlp_down",
    /// What chooses the experts or gates the shared one.
    Router = "router",
    /// The routed experts' gates.
    ExpertGate = "expert_gate",
    /// The routed experts' up projections.
    ExpertUp = "expert_up",
    /// The routed experts' down projections.
    ExpertDown = "expert_down",
    /// The shared expert's gate.
    SharedGate = "shared_gate",
    /// The shared expert's up projection.
    SharedUp = "shared_up",
    /// The shared expert's down projection.
    SharedDown = "shared_down",
    /// The MTP head's join of embedding and hidden state.
    MtpJoin = "mtp_join",
    /// Norms, biases, convolutions and decays, which are never quantized.
    Small = "small",
}

/// A tensor's index in [`Model::tensors`](crate::Model::tensors).
pub type TensorId = usize;

/// One tensor of a model, as MLX names and shapes it.
#[derive(Clone, Debug)]
pub struct Tensor {
    /// The index in the model.
    pub id: TensorId,
    /// The full MLX name.
    pub name: String,
    /// The full GGUF name, which importance matrices use too.
    pub gguf_name: String,
    /// Row-major. A stack of experts is `[experts, out, in]`.
    pub shape: Vec<usize>,
    /// What it does.
    pub role: Role,
    /// The layer that it belongs to. The MTP head counts as the layer after the last.
    pub layer: Option<usize>,
    /// Whether it belongs to the MTP head.
    pub mtp: bool,
    /// Whether it is stored in f32 whatever the other floats are.
    pub keep_f32: bool,
    /// The vector that this projection adds to its output.
    pub bias: Option<TensorId>,
    pub(crate) hf_name: String,
    pub(crate) form: Form,
    pub(crate) gguf_rows: Order,
    pub(crate) gguf_columns: Order,
    /// The larger tensors that it may be a part of.
    pub(crate) gguf_joined: Option<Joined>,
    pub(crate) hf_joined: Option<Joined>,
    /// What stands before and after the expert's number, where each expert is its own tensor.
    pub(crate) hf_per_expert: Option<(String, String)>,
}

/// How stored values differ between formats.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Form {
    Plain,
    /// A GGUF may leave it out, and llama.cpp then adds nothing.
    Bias,
    /// Hugging Face stores the multiplier minus one.
    ShiftedNorm,
    /// GGUF stores `-exp(value)`.
    LogDecay,
    /// `[C, taps, 1]` in MLX, `[C, 1, taps]` in Hugging Face, `[C, taps]` in GGUF.
    Convolution,
}

/// Rows `first..` of every `rows` rows of the tensor `name`.
#[derive(Clone, Debug)]
pub(crate) struct Joined {
    pub name: String,
    pub first: usize,
    pub rows: usize,
}

/// Where GGUF keeps each of MLX's rows or columns.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Order {
    Same,
    /// Within each head of this width, GGUF interleaves the two rotary halves.
    Rotary(usize),
    /// From `first` on, GGUF deals the value heads out to the key heads in turn.
    ValueHeads {
        first: usize,
        width: usize,
        key_heads: usize,
        per_key: usize,
    },
}

impl Order {
    pub fn gguf_index(self, index: usize) -> usize {
        match self {
            Self::Rotary(width) => {
                let within = index % width;
                index - within + 2 * (within % (width / 2)) + within / (width / 2)
            }
            Self::ValueHeads { first, width, key_heads, per_key } if index >= first => {
                let (head, within) = ((index - first) / width, (index - first) % width);
                first + (head % per_key * key_heads + head / per_key) * width + within
            }
            _ => index,
        }
    }
}

impl Tensor {
    /// The MLX module path: the name without `.weight`.
    pub fn module(&self) -> &str {
        self.name.strip_suffix(".weight").unwrap_or(&self.name)
    }

    /// Whether MLX can hold it quantized, given a fitting width.
    pub fn is_matrix(&self) -> bool {
        self.role != Role::Small
    }

    /// The number of values.
    pub fn values(&self) -> usize {
        self.shape.iter().product()
    }

    /// The length of a row: a matrix's inputs, a convolution's taps, or a whole vector.
    pub fn columns(&self) -> usize {
        self.shape[if self.form == Form::Convolution { 1 } else { self.shape.len() - 1 }]
    }

    /// The number of rows, over all experts.
    pub fn rows(&self) -> usize {
        self.values() / self.columns()
    }

    /// The number of stacked experts, or 1.
    pub fn experts(&self) -> usize {
        if self.is_matrix() && self.shape.len() == 3 { self.shape[0] } else { 1 }
    }

    /// The rows of one expert.
    pub fn outputs(&self) -> usize {
        self.rows() / self.experts()
    }

    /// The rows that belong to `expert`. A tensor that is no stack has only expert 0.
    pub fn expert_rows(&self, expert: usize) -> Range<usize> {
        expert * self.outputs()..(expert + 1) * self.outputs()
    }

    /// The index that GGUF gives to MLX's column `column`.
    pub fn gguf_column(&self, column: usize) -> usize {
        self.gguf_columns.gguf_index(column)
    }

    /// The GGUF name of the larger tensor that some files join this one into.
    pub fn gguf_joined_name(&self) -> Option<&str> {
        self.gguf_joined.as_ref().map(|joined| joined.name.as_str())
    }

    /// The MLX column of each of GGUF's columns.
    pub fn columns_from_gguf(&self) -> Vec<usize> {
        let mut columns = vec![0; self.columns()];
        (0..self.columns()).for_each(|column| columns[self.gguf_column(column)] = column);
        columns
    }

    /// Every name that another GGUF of the same model may hold it under. That file may join it into a larger tensor,
    /// and may tie its head where this model does not, or the other way round.
    pub fn gguf_names(&self) -> impl Iterator<Item = &str> {
        let heads = if self.role == Role::Head { &["output.weight", "token_embd.weight"][..] } else { &[] };
        [self.gguf_name.as_str()].into_iter().chain(self.gguf_joined_name()).chain(heads.iter().copied())
    }

    /// Whether the raw form, which a checkpoint with an MTP head must use, stores it differently.
    pub fn differs_in_raw_form(&self) -> bool {
        matches!(self.form, Form::ShiftedNorm | Form::Convolution)
    }

    /// The shape in the raw form.
    pub fn raw_shape(&self) -> Vec<usize> {
        if self.form == Form::Convolution { vec![self.shape[0], 1, self.shape[1]] } else { self.shape.clone() }
    }

    /// Turns values as [`Weights`](crate::Weights) gives them into those of the raw form.
    pub fn to_raw_form(&self, values: &mut [f32]) {
        if self.form == Form::ShiftedNorm {
            values.iter_mut().for_each(|value| *value -= 1.0);
        }
    }
}
