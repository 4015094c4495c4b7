//! Downloads are in `quantloom-hub`.
