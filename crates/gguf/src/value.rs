use std::collections::BTreeMap;

use serde::{Serialize, Serializer};

/// A file's metadata by key.
pub type Metadata = BTreeMap<String, Value>;

/// A metadata value. It serializes as the bare number, string or list.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
#[expect(missing_docs, reason = "each variant is the GGUF type of that name")]
pub enum Value {
    U8(u8),
    I8(i8),
    U16(u16),
    I16(i16),
    U32(u32),
    I32(i32),
    #[serde(serialize_with = "shortest_decimal")]
    F32(f32),
    Bool(bool),
    String(String),
    Array(Vec<Value>),
    U64(u64),
    I64(i64),
    F64(f64),
    /// An array of numbers that is kept as it is stored, since the file's arrays hold more than 2^20 of them.
    Packed(PackedArray),
}

/// The contents of a [`Value::Packed`].
#[derive(Clone, Debug, PartialEq)]
pub struct PackedArray {
    pub(crate) item_type: u32,
    pub(crate) bytes: Box<[u8]>,
}

impl PackedArray {
    /// The numbers, in order.
    pub fn items(&self) -> impl ExactSizeIterator<Item = Value> {
        let width = Value::number_width(self.item_type).expect("only numbers are packed");
        self.bytes.chunks_exact(width).map(|bytes| Value::number(self.item_type, bytes))
    }
}

impl Serialize for PackedArray {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.items())
    }
}

/// Widening would turn the 1e-6 that the author wrote into 9.99999997e-7.
fn shortest_decimal<S: Serializer>(value: &f32, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_f64(value.to_string().parse().unwrap_or(f64::NAN))
}

impl Value {
    /// The value of any integer type, unless it is negative.
    pub fn as_u64(&self) -> Option<u64> {
        match *self {
            Self::U8(v) => Some(v.into()),
            Self::U16(v) => Some(v.into()),
            Self::U32(v) => Some(v.into()),
            Self::U64(v) => Some(v),
            Self::I8(v) => v.try_into().ok(),
            Self::I16(v) => v.try_into().ok(),
            Self::I32(v) => v.try_into().ok(),
            Self::I64(v) => v.try_into().ok(),
            _ => None,
        }
    }

    /// The text of a string.
    pub fn as_str(&self) -> Option<&str> {
        match self {
            Self::String(text) => Some(text),
            _ => None,
        }
    }

    /// The stored size of a number or a flag, or `None` for any other type.
    pub(crate) fn number_width(type_id: u32) -> Option<usize> {
        match type_id {
            0 | 1 | 7 => Some(1),
            2 | 3 => Some(2),
            4..=6 => Some(4),
            10..=12 => Some(8),
            _ => None,
        }
    }

    /// The number or flag that `bytes` store, which are as many as [`number_width`](Self::number_width) says.
    pub(crate) fn number(type_id: u32, bytes: &[u8]) -> Self {
        let mut widened = [0; 8];
        widened[..bytes.len()].copy_from_slice(bytes);
        let bits = u64::from_le_bytes(widened);
        match type_id {
            0 => Self::U8(bits as u8),
            1 => Self::I8(bits as i8),
            2 => Self::U16(bits as u16),
            3 => Self::I16(bits as i16),
            4 => Self::U32(bits as u32),
            5 => Self::I32(bits as i32),
            6 => Self::F32(f32::from_bits(bits as u32)),
            7 => Self::Bool(bits != 0),
            10 => Self::U64(bits),
            11 => Self::I64(bits as i64),
            _ => Self::F64(f64::from_bits(bits)),
        }
    }

    pub(crate) fn type_id(&self) -> u32 {
        match self {
            Self::U8(_) => 0,
            Self::I8(_) => 1,
            Self::U16(_) => 2,
            Self::I16(_) => 3,
            Self::U32(_) => 4,
            Self::I32(_) => 5,
            Self::F32(_) => 6,
            Self::Bool(_) => 7,
            Self::String(_) => 8,
            Self::Array(_) | Self::Packed(_) => 9,
            Self::U64(_) => 10,
            Self::I64(_) => 11,
            Self::F64(_) => 12,
        }
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::String(text.to_owned())
    }
}
