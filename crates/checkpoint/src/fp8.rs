//! 8-bit floats.

use half::f16;

use crate::Dtype;

/// The value of each byte, if `dtype` is an 8-bit float.
pub(crate) fn table(dtype: Dtype) -> Option<[f32; 256]> {
    let decode: fn(u16) -> f32 = match dtype {
        Dtype::F8_E4M3 => |byte| match byte & 0x7f {
            0x7f => f32::NAN,
            // Moved into an f16, whose exponent bias is 8 more.
            magnitude => f16::from_bits((byte & 0x80) << 8 | magnitude << 7).to_f32() * 256.0,
        },
        Dtype::F8_E5M2 => |byte| f16::from_bits(byte << 8).to_f32(),
        Dtype::F8_E8M0 => |byte| if byte == 0xff { f32::NAN } else { (f32::from(byte) - 127.0).exp2() },
        _ => return None,
    };
    Some(std::array::from_fn(|byte| decode(byte as u16)))
}
