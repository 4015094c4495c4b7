//! Plain text and chats, for calibration and for scoring.
