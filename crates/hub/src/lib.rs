//! A client of the Hugging Face hub and its cache.
