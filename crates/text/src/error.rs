/// The result of reading, rendering or tokenizing.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a text gave no tokens. The caller knows the file's name, and adds it.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The text could not be read.
    #[error(transparent)]
    Io(#[from] std::io::Error),
    /// The text is malformed, passes a limit, or holds a chat that cannot be rendered. The message says where.
    #[error("{0}")]
    Input(String),
    /// The tokenizer is malformed, or failed.
    #[error("tokenizer: {0}")]
    Tokenizer(String),
    /// A chat was to be rendered for a model that has no template for it.
    #[error("the model has no chat template")]
    NoTemplate,
    /// The chat template is malformed, or refused the chat.
    #[error("chat template: {0}")]
    Template(String),
}
