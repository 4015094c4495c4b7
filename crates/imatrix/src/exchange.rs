use std::collections::BTreeMap;

use ndarray::Array2;

use crate::Error;

/// One tensor of an imatrix file, with one row per expert.
pub type Array = Array2<f32>;

/// The tensors of an imatrix file by name.
pub type Arrays = BTreeMap<String, Array>;

pub(crate) const SUMS: &str = ".in_sum2";
pub(crate) const COUNTS: &str = ".counts";

/// The weight that an imatrix tensor describes, if it is the first of that weight's tensors.
pub fn entry_name(array_name: &str) -> Option<&str> {
    array_name.strip_suffix(SUMS)
}

/// The arrays `name + suffix`: all of them, checked, or none.
pub(crate) fn take<const N: usize, E: From<Error>>(
    name: &str,
    suffixes: [&str; N],
    mut read: impl FnMut(&str) -> Result<Option<Array>, E>,
) -> Result<Option<[Array; N]>, E> {
    let mut arrays = Vec::new();
    for suffix in suffixes {
        match read(&format!("{name}{suffix}"))? {
            None if arrays.is_empty() => return Ok(None),
            None => return Err(Error::entry(name, format!("has no {suffix}")).into()),
            Some(array) if !array.iter().all(|value| value.is_finite() && *value >= 0.0) => {
                return Err(Error::entry(name, format!("holds NaN, infinity or a negative value in {suffix}")).into());
            }
            Some(array) => arrays.push(array),
        }
    }
    Ok(arrays.try_into().ok())
}

/// `array` with column `c` taken from column `source(c)`.
pub(crate) fn gather_columns(array: &Array, source: impl Fn(usize) -> usize) -> Array {
    let sources: Vec<usize> = (0..array.ncols()).map(source).collect();
    Array::from_shape_fn(array.dim(), |(row, column)| array[[row, sources[column]]])
}
