//! What a container of tensors must offer for a model to be found in it.

use rayon::prelude::*;

use crate::StoreError;

/// Values compared at a time: few enough to stay in cache.
const BAND_VALUES: usize = 64 << 10;

/// Whose names and transforms a container uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Naming {
    /// llama.cpp's.
    Gguf,
    /// Hugging Face's or MLX's, which are told apart tensor by tensor.
    Safetensors,
}

/// A container of named tensors that decode to f32.
pub trait Store: Sync {
    /// Whose names it uses.
    fn naming(&self) -> Naming;

    /// Every tensor's name.
    fn names(&self) -> Vec<&str>;

    /// The row-major shape of a tensor as it decodes.
    fn shape(&self, name: &str) -> Option<&[usize]>;

    /// Fills `out` with the row-major values from index `start` on. `start` and the length of `out` count values, and
    /// are multiples of the length of a stored row. Calls come from any thread and in any order, and may repeat.
    ///
    /// # Errors
    /// Whatever keeps the container from being read.
    fn read(&self, name: &str, start: usize, out: &mut [f32]) -> Result<(), StoreError>;

    /// A norm's multiplier, from a stored value that is one less. A store that stands for what a runtime computes
    /// can round the sum as the runtime does.
    fn plus_one(&self, _name: &str, stored: f32) -> f32 {
        stored + 1.0
    }
}

/// Every value of a small tensor.
pub(crate) fn read_whole(store: &impl Store, name: &str) -> Result<Vec<f32>, StoreError> {
    let mut values = vec![0.0; store.shape(name).unwrap_or_default().iter().product()];
    store.read(name, 0, &mut values)?;
    Ok(values)
}

/// Whether two stored matrices are the same. A fine-tune may change only a few rows, so no sample will do.
pub(crate) fn are_equal(store: &impl Store, one: &str, other: &str) -> Result<bool, StoreError> {
    let Some(&[rows, columns]) =
        store.shape(one).filter(|&shape| Some(shape) == store.shape(other) && !shape.contains(&0))
    else {
        return Ok(false);
    };
    let band_rows = BAND_VALUES.div_ceil(columns);
    let band_is_equal = |first_row: usize| -> Result<bool, StoreError> {
        let mut ours = vec![0.0; band_rows.min(rows - first_row) * columns];
        let mut theirs = ours.clone();
        store.read(one, first_row * columns, &mut ours)?;
        store.read(other, first_row * columns, &mut theirs)?;
        Ok(ours.iter().zip(&theirs).fold(true, |all, (a, b)| all & (a == b)))
    };
    let bands = (0..rows).into_par_iter().step_by(band_rows).map(band_is_equal);
    bands.find_any(|equal| !matches!(equal, Ok(true))).unwrap_or(Ok(true))
}
