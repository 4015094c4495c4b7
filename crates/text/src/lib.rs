//! Plain text and chats as tokens: streamed reading, chat templates and windows.
