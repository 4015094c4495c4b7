//! The gated MLP, `silu(gate) * up`: dense, shared, or a stack of experts.

use quantloom_kernels::Matrix;
use quantloom_kernels::elementwise::{swiglu, swiglu_backward};
use quantloom_kernels::matrix::{row, rows_mut};
use rayon::prelude::*;

use crate::builder::Builder;
use crate::core::unpack;
use crate::tensor::Joined;
use crate::{Branch, Carry, Core, Error, Gate, Pass, Role, Router, Scoring, TensorId};

const MAX_EXPERTS: usize = 4096;

/// `silu(gate) * up`, over those two parts.
#[derive(Clone, Copy, Debug)]
pub struct Swiglu;

impl Core for Swiglu {
    fn forward(&self, _: &Pass, parts: Vec<Matrix>, _: &mut Carry) -> Result<Matrix, Error> {
        let [gate, mut up] = unpack(parts);
        rows_mut(&mut up).enumerate().for_each(|(token, up)| swiglu(up, row(&gate, token)));
        Ok(up)
    }

    fn backward(&self, _: &Pass, parts: Vec<Matrix>, _: &Matrix, at_result: Matrix) -> Result<Vec<Matrix>, Error> {
        let [mut gate, mut up] = unpack(parts);
        let pairs = rows_mut(&mut up).zip(rows_mut(&mut gate)).enumerate();
        pairs.for_each(|(token, (up, gate))| swiglu_backward(up, gate, row(&at_result, token)));
        Ok(vec![gate, up])
    }

    fn mixes_tokens(&self) -> bool {
        false
    }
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

impl Builder<'_> {
    /// Gate, up and down under `module`, with `stack` as their leading dimensions.
    fn swiglu(&mut self, suffix: &str, module: &str, roles: [Role; 3], stack: &[usize], width: usize) -> Branch {
        let hidden = self.model.hidden;
        let mut add = |x: &str, role, matrix: [usize; 2]| {
            self.weight(&format!("ffn_{x}{suffix}"), &format!("{module}.{x}_proj"), role, &[stack, &matrix].concat()).id
        };
        let inputs = [add("gate", roles[0], [width, hidden]), add("up", roles[1], [width, hidden])];
        Branch::new(&inputs, Swiglu, add("down", roles[2], [hidden, width]))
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
        config.support_only_if(count <= MAX_EXPERTS, count_key, "passes the limit of 4096")?;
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
}
