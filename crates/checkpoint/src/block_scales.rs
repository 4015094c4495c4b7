//! The block scales without which 8-bit floats mean nothing.

use crate::{Dtype, Error, Reader};

/// The scales of an FP8 matrix or stack: one per block, row or matrix. The last block may be partial.
#[derive(Clone, Debug)]
pub struct BlockScales {
    name: String,
    matrix: [usize; 2],
    block: [usize; 2],
}

impl BlockScales {
    /// Finds the scales of the tensor `name`, or `None` if it is not FP8. `block` is the config's block size.
    ///
    /// # Errors
    /// If the tensor is FP8 and has no scales, or their shape does not fit it.
    pub fn find(reader: &Reader, name: &str, block: Option<[usize; 2]>) -> Result<Option<Self>, Error> {
        let entry = reader.entry(name)?;
        if !matches!(entry.dtype, Dtype::F8_E4M3 | Dtype::F8_E5M2) {
            return Ok(None);
        }
        let candidates = ["_scale_inv", "_scale"].map(|suffix| format!("{name}{suffix}"));
        let found = candidates.into_iter().find_map(|name| Some((&reader.entries.get(&name)?.shape, name)));
        let (Some((shape, scales)), [stack @ .., rows, columns]) = (found, &entry.shape[..]) else {
            return Err(reader.error(name, format!("is FP8 ({}) but has no scales in {name}_scale_inv", entry.dtype)));
        };
        let matrix = [*rows, *columns];
        let fits = |block: &[usize; 2]| {
            let grid = [0, 1].map(|axis| matrix[axis].div_ceil(block[axis].max(1)));
            let squeezed = |shape: &[usize]| shape.iter().copied().filter(|&size| size != 1).collect::<Vec<_>>();
            !block.contains(&0) && squeezed(shape) == squeezed(&[stack, &grid].concat())
        };
        match [block.unwrap_or([128, 128]), matrix, [1, matrix[1]]].into_iter().find(fits) {
            Some(block) => Ok(Some(Self { name: scales, matrix, block })),
            None => {
                Err(reader
                    .error(&scales, format!("has shape {shape:?}, which fits no FP8 blocks of {:?}", entry.shape)))
            }
        }
    }

    /// The name of the tensor of scales.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Scales whole rows that [`Reader::read_f32`] gave from element `start` on.
    ///
    /// # Errors
    /// If the scales cannot be read.
    pub fn apply(&self, reader: &Reader, start: usize, values: &mut [f32]) -> Result<(), Error> {
        let [rows, columns] = self.matrix;
        let [block_rows, block_columns] = self.block;
        let mut scales = vec![0.0; columns.div_ceil(block_columns)];
        let mut loaded = None;
        for (row, values) in (start / columns..).zip(values.chunks_mut(columns)) {
            let scale_row = row / rows * rows.div_ceil(block_rows) + row % rows / block_rows;
            if loaded.replace(scale_row) != Some(scale_row) {
                reader.read_f32(&self.name, scale_row * scales.len(), &mut scales)?;
            }
            for (block, scale) in values.chunks_mut(block_columns).zip(&scales) {
                block.iter_mut().for_each(|value| *value *= scale);
            }
        }
        Ok(())
    }
}
