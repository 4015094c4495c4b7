//! The file behind a tape, and which parts of it are free.

use std::collections::{BTreeSet, HashSet};
use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// A stretch of the file. Rooms are ordered by size.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct Room {
    bytes: u64,
    pub offset: u64,
}

pub(crate) enum Place {
    /// A nameless file in this folder.
    Nameless(PathBuf),
    Named(PathBuf),
}

pub(crate) struct Spill {
    pub place: Place,
    file: Option<Arc<File>>,
    end: u64,
    free: BTreeSet<Room>,
    /// The rooms of the last two saves. A kill may have kept the record of the later one from being written.
    saved: [HashSet<Room>; 2],
    /// Rooms that are given up, but that one of those saves still needs.
    retired: Vec<Room>,
}

impl Spill {
    /// `saved` is what an earlier process left in the file.
    pub fn new(place: Place, saved: HashSet<Room>) -> Self {
        let end = saved.iter().map(|room| room.offset + room.bytes).max().unwrap_or(0);
        Self { place, file: None, end, free: BTreeSet::new(), saved: [HashSet::new(), saved], retired: Vec::new() }
    }

    pub fn file(&mut self) -> io::Result<Arc<File>> {
        let file = match (&self.file, &self.place) {
            (Some(file), _) => return Ok(file.clone()),
            (None, Place::Nameless(folder)) => tempfile::tempfile_in(folder)?,
            (None, Place::Named(path)) => {
                File::options().read(true).write(true).create(true).truncate(false).open(path)?
            }
        };
        Ok(self.file.insert(file.into()).clone())
    }

    pub fn allot(&mut self, bytes: u64) -> Room {
        if let Some(&fitting) = self.free.range(Room { bytes, offset: 0 }..).next() {
            self.free.remove(&fitting);
            return fitting;
        }
        let offset = self.end;
        self.end += bytes;
        Room { bytes, offset }
    }

    pub fn release(&mut self, room: Room) {
        if self.saved.iter().any(|saved| saved.contains(&room)) {
            self.retired.push(room);
        } else {
            self.free.insert(room);
        }
    }

    /// Keeps `rooms` from being written over, in place of those of the save before last.
    pub fn protect(&mut self, rooms: HashSet<Room>) {
        self.saved = [std::mem::take(&mut self.saved[1]), rooms];
        std::mem::take(&mut self.retired).into_iter().for_each(|room| self.release(room));
    }
}
