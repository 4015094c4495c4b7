//! How MLX stores a quantized module: `.weight` holds each row's codes, and `.scales` and `.biases` one value a group.

use std::ops::Range;

use half::f16;

use crate::{Dtype, Error, Reader, Shards, Spec};

impl Spec {
    /// The three tensors of a quantized module whose weights have `shape`. `float` is the type of scales and biases.
    ///
    /// # Panics
    /// Unless the last dimension is a whole number of groups, a group is a whole number of 32 weights, `float` is F32,
    /// F16 or BF16, and `module` comes without its `.weight`.
    pub fn packed(module: &str, shape: &[usize], bits: usize, group: usize, float: Dtype) -> [Self; 3] {
        let (&columns, rows) = shape.split_last().expect("a module's weights have rows");
        assert!(group > 0 && group.is_multiple_of(32) && columns.is_multiple_of(group), "{module}: no whole groups");
        assert!(matches!(float, Dtype::F32 | Dtype::F16 | Dtype::BF16), "{module}: scales cannot be {float}");
        assert!(!module.ends_with(".weight"), "{module}: this is a tensor, not its module");
        [
            ("weight", Dtype::U32, columns / 32 * bits),
            ("scales", float, columns / group),
            ("biases", float, columns / group),
        ]
        .map(|(part, dtype, width)| Self::new(format!("{module}.{part}"), dtype, &[rows, &[width]].concat()))
    }
}

/// Each part's name, and its values in one row.
fn parts(files: &Reader, module: &str) -> Result<[(String, usize); 3], Error> {
    let part = |part: &str| {
        let name = format!("{module}.{part}");
        files.entry(&name).map(|entry| entry.shape.last().copied().unwrap_or(1)).map(|width| (name, width))
    };
    Ok([part("weight")?, part("scales")?, part("biases")?])
}

impl Shards {
    /// Whether all three parts of a [packed](Spec::packed) module are [complete](Self::is_complete).
    pub fn is_module_complete(&self, module: &str) -> bool {
        parts(&self.files, module).is_ok_and(|parts| parts.iter().all(|(name, _)| self.is_complete(name)))
    }

    /// Writes rows of a [packed](Spec::packed) module from `first_row` on, counted over all experts of a stack.
    ///
    /// # Errors
    /// As [`write_f32`](Self::write_f32), if the three parts are not the same rows of the planned format, and if
    /// a scale or a bias was not rounded to the planned type, since the codes would no longer suit it.
    pub fn write_packed(
        &self,
        module: &str,
        first_row: usize,
        words: &[u32],
        scales: &[f32],
        biases: &[f32],
    ) -> Result<(), Error> {
        let [(weight, row_words), (scales_name, groups), (biases_name, _)] = parts(&self.files, module)?;
        if words.len() * groups != scales.len() * row_words || biases.len() != scales.len() {
            let given = format!("{} words, {} scales and {} biases", words.len(), scales.len(), biases.len());
            let cause = format!(
                "was planned in another format, with {row_words} words and {groups} groups a row, than {given}"
            );
            return Err(self.files.error(&weight, cause));
        }
        let dtype = self.files.entry(&scales_name)?.dtype;
        let fits = |&value: &f32| match dtype {
            Dtype::BF16 => value.to_bits() & 0xffff == 0,
            Dtype::F16 => f16::from_f32(value).to_f32().to_bits() == value.to_bits(),
            _ => true,
        };
        if !scales.iter().chain(biases).all(fits) {
            return Err(self.files.error(&weight, format!("has scales or biases that were not rounded to {dtype}")));
        }
        self.write(&weight, first_row * row_words, words)?;
        self.write_f32(&scales_name, first_row * groups, scales)?;
        self.write_f32(&biases_name, first_row * groups, biases)
    }
}

impl Reader {
    /// The words, scales and biases of some rows of a [packed](Spec::packed) module.
    ///
    /// # Errors
    /// As [`read_f32`](Self::read_f32).
    #[expect(clippy::type_complexity, reason = "the three parts are named above")]
    pub fn read_packed(&self, module: &str, rows: Range<usize>) -> Result<(Vec<u32>, Vec<f32>, Vec<f32>), Error> {
        let [(weight, row_words), scales, biases] = parts(self, module)?;
        self.locate::<u32>(&weight, rows.start.saturating_mul(row_words), rows.len().saturating_mul(row_words))?;
        let mut words = vec![0; rows.len() * row_words];
        self.read(&weight, rows.start * row_words, &mut words)?;
        let floats = |(name, width): (String, usize)| {
            let mut values = vec![0.0; rows.len() * width];
            self.read_f32(&name, rows.start * width, &mut values).map(|()| values)
        };
        Ok((words, floats(scales)?, floats(biases)?))
    }
}
