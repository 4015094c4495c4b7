use std::fs::File;
use std::io;

use rustix::io::Errno;

/// Makes what was written to a file, or to a folder's list of names, survive a power cut.
///
/// # Errors
/// If the file system fails.
pub fn flush(file: &File) -> io::Result<()> {
    or_weaker(file.sync_all(), || Ok(rustix::fs::fsync(file)?))
}

/// On macOS, `sync_all` also empties the drive's own cache, and a share refuses that. `fsync` is all that it offers.
fn or_weaker(full: io::Result<()>, weaker: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    const NOT_OFFERED: [Errno; 5] = [Errno::NOTSUP, Errno::OPNOTSUPP, Errno::INVAL, Errno::NOTTY, Errno::NOSYS];
    match full {
        Err(error) if Errno::from_io_error(&error).is_some_and(|errno| NOT_OFFERED.contains(&errno)) => weaker(),
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_share_gets_the_weaker_flush_and_a_failing_disk_does_not() {
        let after = |errno: Errno| or_weaker(Err(errno.into()), || Ok(()));
        assert!(after(Errno::NOTSUP).is_ok() && after(Errno::INVAL).is_ok());
        assert_eq!(after(Errno::NOSPC).unwrap_err().kind(), io::ErrorKind::StorageFull);
    }
}
