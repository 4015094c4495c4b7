use std::fmt;

use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use half::{bf16, f16};
use serde::{Deserialize, Serialize};

use crate::Error;

/// A bit width and a group size that MLX supports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "Unchecked")]
pub struct Format {
    bits: u8,
    group: u8,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Unchecked {
    bits: usize,
    group: usize,
}

impl TryFrom<Unchecked> for Format {
    type Error = Error;

    fn try_from(Unchecked { bits, group }: Unchecked) -> Result<Self, Error> {
        Self::new(bits, group)
    }
}

impl Format {
    /// The bit widths: 2, 3, 4, 5, 6 and 8.
    pub const BITS: [usize; 6] = [2, 3, 4, 5, 6, 8];
    /// The group sizes: 32, 64 and 128.
    pub const GROUPS: [usize; 3] = [32, 64, 128];

    /// The format of `bits` bits per code and `group` weights per scale and bias.
    ///
    /// # Errors
    /// [`Error::Format`] unless both are in [`BITS`](Self::BITS) and [`GROUPS`](Self::GROUPS).
    pub fn new(bits: usize, group: usize) -> Result<Self, Error> {
        let valid = Self::BITS.contains(&bits) && Self::GROUPS.contains(&group);
        valid.then_some(Self { bits: bits as u8, group: group as u8 }).ok_or(Error::Format { bits, group })
    }

    /// Every format that can hold rows of `columns` weights. There is none unless that is a multiple of 32.
    pub fn all_for(columns: usize) -> impl Iterator<Item = Self> {
        let all = Self::BITS.into_iter().flat_map(|b| Self::GROUPS.map(|g| Self { bits: b as u8, group: g as u8 }));
        all.filter(move |format| columns.is_multiple_of(format.group()))
    }

    /// This format, or the same bits in the largest smaller group that divides `columns`.
    pub fn narrowed_for(self, columns: usize) -> Option<Self> {
        Self::all_for(columns).filter(|other| other.bits == self.bits && other.group <= self.group).last()
    }

    /// Bits per code.
    pub fn bits(self) -> usize {
        self.bits.into()
    }

    /// Weights per scale and bias.
    pub fn group(self) -> usize {
        self.group.into()
    }

    /// The 32-bit words that the codes of `weights` weights fill.
    pub fn words(self, weights: usize) -> usize {
        weights / 32 * self.bits()
    }

    /// The bytes that `weights` weights take, scales and biases included. They must be whole groups.
    pub fn bytes(self, weights: usize) -> u64 {
        4 * (self.words(weights) + weights / self.group()) as u64
    }

    pub(crate) fn top_code(self) -> f32 {
        ((1u32 << self.bits) - 1) as f32
    }

    pub(crate) fn check_width(self, columns: usize) -> Result<(), Error> {
        if columns == 0 || !columns.is_multiple_of(self.group()) {
            return Err(Error::Shape(format!("a row of {columns} is no whole number of groups of {}", self.group)));
        }
        Ok(())
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}b/g{}", self.bits, self.group)
    }
}

/// The 16-bit type of scales, biases and tensors left in float.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Dtype {
    /// bfloat16, the default: the range of f32, and 8 significant bits.
    #[default]
    Bf16,
    /// float16: 11 significant bits, and nothing above 65504.
    F16,
}

impl Dtype {
    /// The largest activation that a runtime can hold in this type, if that is less than it could in f32.
    pub fn activation_limit(self) -> Option<f32> {
        match self {
            Self::Bf16 => None,
            Self::F16 => Some(65_504.0),
        }
    }

    /// The bits of each value, rounded to nearest with ties to even.
    ///
    /// # Errors
    /// [`Error::NotFinite`] for NaN or infinity, and [`Error::Overflow`] for a value that would become infinite.
    pub fn encode(self, values: &[f32]) -> Result<Vec<u16>, Error> {
        let mut bits = vec![0u16; values.len()];
        let infinity = match self {
            Self::Bf16 => {
                bits.reinterpret_cast_mut::<bf16>().convert_from_f32_slice(values);
                bf16::INFINITY.to_bits()
            }
            Self::F16 => {
                bits.reinterpret_cast_mut::<f16>().convert_from_f32_slice(values);
                f16::INFINITY.to_bits()
            }
        };
        if bits.iter().fold(0, |largest, bits| largest.max(bits & 0x7fff)) >= infinity {
            return Err(self.refusal(values));
        }
        Ok(bits)
    }

    /// The nearest value that this type holds.
    pub fn round(self, value: f32) -> f32 {
        match self {
            Self::Bf16 => bf16::from_f32(value).to_f32(),
            Self::F16 => f16::from_f32(value).to_f32(),
        }
    }

    /// Why `values` led to something that this type cannot hold.
    pub(crate) fn refusal<'a>(self, values: impl IntoIterator<Item = &'a f32>) -> Error {
        if values.into_iter().all(|value| value.is_finite()) { Error::Overflow(self) } else { Error::NotFinite }
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Bf16 => "bfloat16",
            Self::F16 => "float16",
        })
    }
}
