//! Sources are read as their own runtimes read them, or refused by name.
