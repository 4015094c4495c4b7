use std::io::{self, Write};

use crate::header::{MAGIC, alignment};
use crate::{Kind, Metadata, Value};

/// Streams a GGUF file: the header first, then each tensor's bytes in table order, in pieces of any size.
#[derive(Debug)]
pub struct Writer<W> {
    out: W,
    alignment: u64,
    /// The sizes of the unfinished tensors, last first.
    pending: Vec<u64>,
    written: u64,
}

fn invalid(cause: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, cause)
}

impl<W: Write> Writer<W> {
    /// Writes the header for tensors given by name, row-major shape and kind.
    ///
    /// # Errors
    /// If an array mixes types, a row is not a whole number of blocks, or the write fails.
    pub fn new(mut out: W, metadata: &Metadata, tensors: &[(String, Vec<usize>, Kind)]) -> io::Result<Self> {
        let alignment = alignment(metadata).map_err(invalid)?;
        let mut header = MAGIC.to_vec();
        header.extend(3u32.to_le_bytes());
        header.extend([tensors.len(), metadata.len()].iter().flat_map(|&count| (count as u64).to_le_bytes()));
        for (key, value) in metadata {
            put_string(&mut header, key);
            header.extend(value.type_id().to_le_bytes());
            put_value(&mut header, value).ok_or_else(|| invalid(format!("key {key:?}: an array mixes types")))?;
        }
        let (mut pending, mut offset) = (Vec::new(), 0u64);
        for (name, shape, kind) in tensors {
            if shape.contains(&0) || !shape.last().unwrap_or(&1).is_multiple_of(kind.block_len()) {
                return Err(invalid(format!("tensor {name:?}: shape {shape:?} does not fit {}", kind.name())));
            }
            put_string(&mut header, name);
            header.extend((shape.len() as u32).to_le_bytes());
            header.extend(shape.iter().rev().flat_map(|&size| (size as u64).to_le_bytes()));
            header.extend((*kind as u32).to_le_bytes());
            header.extend(offset.to_le_bytes());
            let bytes = kind.bytes(shape.iter().product()) as u64;
            pending.push(bytes);
            offset += bytes.next_multiple_of(alignment);
        }
        pending.reverse();
        header.resize(header.len().next_multiple_of(alignment as usize), 0);
        out.write_all(&header)?;
        Ok(Self { out, alignment, pending, written: 0 })
    }

    /// Appends stored bytes to the current tensor, and moves to the next when it is complete.
    ///
    /// # Errors
    /// If the bytes run past the tensor's end, or the write fails.
    pub fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.written += bytes.len() as u64;
        let size = *self.pending.last().filter(|&&size| self.written <= size).ok_or_else(|| {
            invalid(format!("{} bytes were written to a tensor that the table makes smaller", self.written))
        })?;
        self.out.write_all(bytes)?;
        if self.written == size {
            self.out.write_all(&vec![0; (size.next_multiple_of(self.alignment) - size) as usize])?;
            self.pending.pop();
            self.written = 0;
        }
        Ok(())
    }

    /// [`write`](Self::write) for a [`Kind::F32`] tensor.
    ///
    /// # Errors
    /// As `write`.
    pub fn write_f32(&mut self, values: &[f32]) -> io::Result<()> {
        self.write(bytemuck::cast_slice(values))
    }

    /// Flushes and returns the stream.
    ///
    /// # Errors
    /// If a tensor is incomplete, or the flush fails.
    pub fn finish(mut self) -> io::Result<W> {
        if !self.pending.is_empty() {
            return Err(invalid(format!("{} tensors were not written in full", self.pending.len())));
        }
        self.out.flush()?;
        Ok(self.out)
    }
}

fn put_string(out: &mut Vec<u8>, text: &str) {
    out.extend((text.len() as u64).to_le_bytes());
    out.extend(text.as_bytes());
}

fn put_value(out: &mut Vec<u8>, value: &Value) -> Option<()> {
    match value {
        Value::U8(v) => out.push(*v),
        Value::I8(v) => out.extend(v.to_le_bytes()),
        Value::U16(v) => out.extend(v.to_le_bytes()),
        Value::I16(v) => out.extend(v.to_le_bytes()),
        Value::U32(v) => out.extend(v.to_le_bytes()),
        Value::I32(v) => out.extend(v.to_le_bytes()),
        Value::U64(v) => out.extend(v.to_le_bytes()),
        Value::I64(v) => out.extend(v.to_le_bytes()),
        Value::F32(v) => out.extend(v.to_le_bytes()),
        Value::F64(v) => out.extend(v.to_le_bytes()),
        Value::Bool(v) => out.push(u8::from(*v)),
        Value::String(text) => put_string(out, text),
        Value::Packed(array) => {
            out.extend(array.item_type.to_le_bytes());
            out.extend((array.items().len() as u64).to_le_bytes());
            out.extend(&array.bytes);
        }
        Value::Array(items) => {
            let item_type = items.first().unwrap_or(&Value::from("")).type_id();
            out.extend(item_type.to_le_bytes());
            out.extend((items.len() as u64).to_le_bytes());
            for item in items {
                put_value(out, Some(item).filter(|item| item.type_id() == item_type)?)?;
            }
        }
    }
    Some(())
}
