use serde::{Deserialize, Serialize};

use crate::checkpoint::FileDigest;

/// What a build was calibrated on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CalibrationText {
    /// The file, or `None` for the built-in text.
    pub file: Option<FileDigest>,
    /// The tokens used.
    pub tokens: usize,
    /// How many of them the built-in text added to a file that was too poor alone.
    #[serde(default)]
    pub built_in_tokens: usize,
    /// The SHA-256 of their windows, as a JSON list of lists.
    pub tokens_sha256: String,
}
