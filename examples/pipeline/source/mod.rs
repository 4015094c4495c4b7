//! Opens a model, wherever it is, as a [`Source`] of weights with a tokenizer, a licence and an identity.

mod companions;
mod container;
mod digest;
pub(crate) mod front_matter;
#[cfg(feature = "hub")]
mod hub;
mod licence;
mod model;
mod opened;
mod origin;
mod text;

pub(crate) use companions::Companions;
pub(crate) use container::{Coding, Container, Files};
pub use digest::ModelDigest;
#[cfg(feature = "hub")]
pub use hub::{Hub, Repository};
pub use licence::Licence;
pub use model::{Head, Source};
pub(crate) use opened::{Opened, is_safetensors};
pub use origin::Origin;
pub use text::Text;
pub(crate) use text::{MEMORY_PER_BYTE, check_memory, file_name, note_omissions};
