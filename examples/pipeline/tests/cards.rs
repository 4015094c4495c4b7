//! Model cards, and text from users and model files in what we print.
