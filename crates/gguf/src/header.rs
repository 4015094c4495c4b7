use std::collections::HashSet;
use std::io::{ErrorKind, Read};

use crate::{Kind, Metadata, PackedArray, Value};

pub(crate) const MAGIC: [u8; 4] = *b"GGUF";
pub(crate) const DEFAULT_ALIGNMENT: u64 = 32;
const MAX_HEADER_BYTES: u64 = 256 << 20;
const MAX_ENTRIES: u64 = 1 << 20;
const MAX_ARRAY_ITEMS: u64 = 8 << 20;
/// More than any tokenizer has. An unpacked number takes 32 bytes, whatever it takes in the file.
const MAX_UNPACKED_NUMBERS: u64 = 1 << 20;
const MAX_NESTING: usize = 4;
const MAX_DIMENSIONS: u32 = 4;
const MAX_TENSOR_VALUES: usize = 1 << 44;

/// One entry of the tensor table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tensor {
    /// The full name, such as `blk.0.attn_q.weight`.
    pub name: String,
    /// Row-major, so `[out, in]` for a matrix: the reverse of the order in the file.
    pub shape: Vec<usize>,
    /// How the values are stored.
    pub kind: Kind,
    pub(crate) shard: usize,
    pub(crate) offset: u64,
}

impl Tensor {
    /// The number of values.
    pub fn values(&self) -> usize {
        self.shape.iter().product()
    }

    /// The length of a row.
    pub fn columns(&self) -> usize {
        self.shape.last().copied().unwrap_or(1)
    }

    /// The stored size.
    pub fn bytes(&self) -> u64 {
        self.kind.bytes(self.values()) as u64
    }
}

/// The metadata and tensor table of a file or a shard set.
#[derive(Clone, Debug, Default)]
pub struct Header {
    /// The metadata. For a shard set, that of the first shard.
    pub metadata: Metadata,
    /// The tensors, in file order.
    pub tensors: Vec<Tensor>,
}

impl Header {
    /// Parses one file's header from a stream.
    ///
    /// # Errors
    /// The cause, if the header is malformed or passes a limit: 256 MiB, 2^20 keys or tensors, 2^23 array items in
    /// all, or arrays nested more than 4 deep.
    pub fn parse(input: impl Read) -> Result<Self, String> {
        let mut parser = Parser { input, position: 0, items: 0, unpacked_numbers: 0 };
        if parser.bytes().ok() != Some(MAGIC) {
            return Err("this is not a GGUF file: it does not start with \"GGUF\"".into());
        }
        match parser.u32()? {
            2 | 3 => {}
            version if version.swap_bytes() <= 3 => return Err("big-endian GGUF files are not supported".into()),
            version => return Err(format!("GGUF version {version} is not supported, only 2 and 3")),
        }
        let (tensor_count, key_count) = (parser.u64()?, parser.u64()?);
        if tensor_count.max(key_count) > MAX_ENTRIES {
            return Err(format!("{tensor_count} tensors and {key_count} keys: the limit is {MAX_ENTRIES} of each"));
        }
        let mut header = Self::default();
        for _ in 0..key_count {
            let key = parser.string()?;
            let value = parser.u32().and_then(|id| parser.value(id, 0)).map_err(|e| format!("key {key:?}: {e}"))?;
            if header.metadata.insert(key.clone(), value).is_some() {
                return Err(format!("key {key:?} appears twice"));
            }
        }
        for _ in 0..tensor_count {
            let name = parser.string()?;
            header.tensors.push(parser.tensor(&name).map_err(|e| format!("tensor {name:?}: {e}"))?);
        }
        header.place_tensors(parser.position)?;
        Ok(header)
    }

    /// Turns offsets within the data section into offsets within the file.
    fn place_tensors(&mut self, header_bytes: u64) -> Result<(), String> {
        let alignment = alignment(&self.metadata)?;
        let mut by_offset: Vec<_> = self.tensors.iter_mut().collect();
        by_offset.sort_by_key(|tensor| tensor.offset);
        let mut end = 0;
        for tensor in by_offset {
            if tensor.offset < end || tensor.offset > 1 << 60 || !tensor.offset.is_multiple_of(alignment) {
                let (name, offset) = (&tensor.name, tensor.offset);
                return Err(format!("tensor {name:?}: offset {offset} is misaligned, too large or inside another"));
            }
            end = tensor.offset + tensor.bytes();
            tensor.offset += header_bytes.next_multiple_of(alignment);
        }
        Ok(())
    }

    pub(crate) fn repeated_name(&self) -> Option<&str> {
        let mut seen = HashSet::new();
        self.tensors.iter().map(|tensor| tensor.name.as_str()).find(|&name| !seen.insert(name))
    }
}

pub(crate) fn alignment(metadata: &Metadata) -> Result<u64, String> {
    let Some(value) = metadata.get("general.alignment") else { return Ok(DEFAULT_ALIGNMENT) };
    let valid = value.as_u64().filter(|alignment| alignment.is_power_of_two() && *alignment <= 1 << 30);
    valid.ok_or_else(|| "key \"general.alignment\" is not a power of two up to 2^30".into())
}

struct Parser<R> {
    input: R,
    position: u64,
    items: u64,
    unpacked_numbers: u64,
}

const TRUNCATED: &str = "the file is truncated inside its header";

impl<R: Read> Parser<R> {
    fn advance(&mut self, bytes: u64) -> Result<(), String> {
        self.position = self.position.saturating_add(bytes);
        if self.position > MAX_HEADER_BYTES {
            return Err(format!("the header passes the limit of {} MiB", MAX_HEADER_BYTES >> 20));
        }
        Ok(())
    }

    fn fill(&mut self, out: &mut [u8]) -> Result<(), String> {
        self.advance(out.len() as u64)?;
        self.input.read_exact(out).map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof => TRUNCATED.into(),
            _ => error.to_string(),
        })
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N], String> {
        let mut bytes = [0; N];
        self.fill(&mut bytes)?;
        Ok(bytes)
    }

    fn u32(&mut self) -> Result<u32, String> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64, String> {
        self.bytes().map(u64::from_le_bytes)
    }

    fn run_of_bytes(&mut self, length: u64) -> Result<Vec<u8>, String> {
        self.advance(length)?;
        let mut bytes = Vec::with_capacity(length.min(256) as usize);
        self.input.by_ref().take(length).read_to_end(&mut bytes).map_err(|error| error.to_string())?;
        if (bytes.len() as u64) < length {
            return Err(TRUNCATED.into());
        }
        Ok(bytes)
    }

    fn string(&mut self) -> Result<String, String> {
        let length = self.u64()?;
        let bytes = self.run_of_bytes(length)?;
        String::from_utf8(bytes).map_err(|_| format!("the string that ends at byte {} is not UTF-8", self.position))
    }

    fn value(&mut self, type_id: u32, depth: usize) -> Result<Value, String> {
        match type_id {
            8 => self.string().map(Value::String),
            9 => self.array(depth),
            _ => {
                let width = Value::number_width(type_id).ok_or_else(|| format!("value type {type_id} is unknown"))?;
                let mut bytes = [0; 8];
                self.fill(&mut bytes[..width])?;
                Ok(Value::number(type_id, &bytes[..width]))
            }
        }
    }

    fn array(&mut self, depth: usize) -> Result<Value, String> {
        let item_type = self.u32()?;
        let count = self.u64()?;
        self.items = self.items.saturating_add(count);
        if self.items > MAX_ARRAY_ITEMS || depth == MAX_NESTING {
            return Err(format!("arrays pass the limit of {MAX_ARRAY_ITEMS} items or {MAX_NESTING} levels"));
        }
        if let Some(width) = Value::number_width(item_type) {
            if self.unpacked_numbers + count > MAX_UNPACKED_NUMBERS {
                let bytes = self.run_of_bytes(count * width as u64)?.into();
                return Ok(Value::Packed(PackedArray { item_type, bytes }));
            }
            self.unpacked_numbers += count;
        }
        let items = (0..count).map(|_| self.value(item_type, depth + 1));
        items.collect::<Result<_, _>>().map(Value::Array)
    }

    fn tensor(&mut self, name: &str) -> Result<Tensor, String> {
        let rank = self.u32()?;
        if rank > MAX_DIMENSIONS {
            return Err(format!("{rank} dimensions pass the limit of {MAX_DIMENSIONS}"));
        }
        let mut shape = (0..rank).map(|_| Ok(self.u64()? as usize)).collect::<Result<Vec<_>, String>>()?;
        shape.reverse();
        let values = shape.iter().try_fold(1usize, |product, &size| product.checked_mul(size));
        if !values.is_some_and(|values| (1..=MAX_TENSOR_VALUES).contains(&values)) {
            return Err(format!("shape {shape:?} is empty or holds more than 2^44 values"));
        }
        let id = self.u32()?;
        let kind = Kind::from_id(id).ok_or_else(|| format!("ggml type {id} is not supported"))?;
        let tensor = Tensor { name: name.to_owned(), shape, kind, shard: 0, offset: self.u64()? };
        if !tensor.columns().is_multiple_of(kind.block_len()) {
            return Err(format!("a row of {} is not a whole number of {} blocks", tensor.columns(), kind.name()));
        }
        Ok(tensor)
    }
}
