use crate::exchange::{COUNTS, SUMS};
use crate::{Array, Arrays, Error};

/// Parses llama.cpp's legacy `.dat` layout into the arrays that its GGUF layout would hold.
///
/// # Errors
/// [`Error::Legacy`] if the bytes are truncated or malformed.
pub fn parse_legacy(mut bytes: &[u8]) -> Result<Arrays, Error> {
    let mut arrays = Arrays::new();
    for _ in 0..count(&mut bytes)? {
        let name = std::str::from_utf8(counted(&mut bytes, 1)?).map_err(|_| Error::Legacy("a name is not UTF-8"))?;
        let calls = count(&mut bytes)?.max(1);
        let sums: Vec<f32> = counted(&mut bytes, 4)?.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();
        arrays.insert(format!("{name}{SUMS}"), Array::from_shape_vec((1, sums.len()), sums).expect("it is one row"));
        arrays.insert(format!("{name}{COUNTS}"), Array::from_elem((1, 1), calls as f32));
    }
    if arrays.is_empty() { Err(Error::Legacy("it has no entries")) } else { Ok(arrays) }
}

const TRUNCATED: Error = Error::Legacy("it ends inside an entry");

fn count(bytes: &mut &[u8]) -> Result<usize, Error> {
    let (number, rest) = bytes.split_first_chunk().ok_or(TRUNCATED)?;
    *bytes = rest;
    usize::try_from(i32::from_le_bytes(*number)).map_err(|_| Error::Legacy("a count is negative"))
}

/// A count, and then that many items of `size` bytes.
fn counted<'a>(bytes: &mut &'a [u8], size: usize) -> Result<&'a [u8], Error> {
    let length = count(bytes)? * size;
    bytes.split_off(..length).ok_or(TRUNCATED)
}
