//! The files that are open, for the whole process, since the system's limit is the process's.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

const MOST_OPEN: usize = 64;

/// The latest to be opened come first.
static OPEN: Mutex<VecDeque<(u64, Arc<File>)>> = Mutex::new(VecDeque::new());
static NEXT_ID: AtomicU64 = AtomicU64::new(0);

fn open_files() -> MutexGuard<'static, VecDeque<(u64, Arc<File>)>> {
    OPEN.lock().expect("nothing panics under this lock")
}

/// A file that is opened again if others have taken its place.
#[derive(Debug)]
pub(crate) struct Pooled {
    id: u64,
    /// Absolute, since the working directory may change.
    path: PathBuf,
    writable: bool,
}

impl Pooled {
    pub fn new(path: PathBuf, writable: bool) -> Self {
        Self { id: NEXT_ID.fetch_add(1, Ordering::Relaxed), path, writable }
    }

    pub fn file(&self) -> io::Result<Arc<File>> {
        if let Some((_, file)) = open_files().iter().find(|(id, _)| *id == self.id) {
            return Ok(file.clone());
        }
        // Opening can take long on a share, so other threads are not kept waiting.
        let file = Arc::new(File::options().read(true).write(self.writable).open(&self.path)?);
        let mut open = open_files();
        open.truncate(MOST_OPEN - 1);
        open.push_front((self.id, file.clone()));
        Ok(file)
    }
}

impl Drop for Pooled {
    fn drop(&mut self) {
        open_files().retain(|(id, _)| *id != self.id);
    }
}
