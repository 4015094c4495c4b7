//! The command's memory allocator.

/// The system allocator hands each batch's matrices back to the kernel, and then pays to fault them in again.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// mimalloc keeps freed memory for a while, in huge pages. Where a job's limit leaves no room for that, it is told to
/// give memory back at once, which is slower.
pub fn keep_within(needed: u64, limit: u64) {
    // The job caches in one half of what it does not need.
    let room = limit.saturating_sub(needed) / 2;
    let retained = needed / 4 + (40 << 20);
    if room >= retained {
        return;
    }
    #[cfg(target_os = "linux")]
    let _ = rustix::thread::disable_transparent_huge_pages(true);
    #[allow(unsafe_code)]
    // SAFETY: these take no pointers, and only set a number that the allocator reads and ask it to tidy up.
    unsafe {
        libmimalloc_sys::mi_option_set(libmimalloc_sys::mi_option_purge_delay, 0);
        libmimalloc_sys::mi_collect(true);
    }
}
