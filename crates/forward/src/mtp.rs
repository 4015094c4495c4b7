use ndarray::s;

use crate::{Batch, Carry, Error, Matrix, Runner};

impl Runner<'_> {
    /// Runs the MTP head on one batch, from the trunk's final normed `states`, and returns the head's own final normed
    /// states at each depth. `following[d]` holds, for each row, the token `d + 1` places after it.
    ///
    /// Each depth starts from the one before. As in a runtime, a draft attends to the first-depth entries up to its
    /// row and to its own chain. `carries` is as a [`Carry`], for all of the head's blocks.
    ///
    /// # Errors
    /// If the model has no head, and as [`run`](Self::run).
    pub fn drafts(
        &self,
        batch: &Batch,
        states: &Matrix,
        following: &[Vec<u32>],
        carries: &mut Vec<Carry>,
    ) -> Result<Vec<Matrix>, Error> {
        let head = self.model().mtp.as_ref().ok_or_else(|| Error::Unsupported("the model has no MTP head".into()))?;
        carries.resize_with(head.blocks.len(), Carry::default);
        let (hidden, mut drafts) = (self.model().hidden, Vec::<Matrix>::new());
        for (depth, tokens) in following.iter().enumerate() {
            let mut joined = Matrix::zeros((tokens.len(), 2 * hidden));
            joined.slice_mut(s![.., ..hidden]).assign(&self.norm(head.embedding_norm, self.embed(tokens)?)?);
            joined
                .slice_mut(s![.., hidden..])
                .assign(&self.norm(head.hidden_norm, drafts.last().unwrap_or(states).clone())?);
            let mut states = self.project(head.join, joined.view())?;
            for (block, carry) in head.blocks.iter().zip(carries.iter_mut()) {
                carry.attention.draft_depth = depth;
                // Deeper drafts attend to every row of the batch, so it is not split.
                self.advance(block, batch, states.view_mut(), carry)?;
            }
            drafts.push(self.norm(head.final_norm, states)?);
        }
        Ok(drafts)
    }
}
