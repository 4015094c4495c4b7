//! How much memory this process can get.

use std::path::Path;

pub(crate) fn free_memory() -> u64 {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    container_room().unwrap_or(u64::MAX).min(system.available_memory())
}

/// The least room under the memory limit of this process's control group or any above it. `sysinfo` follows a
/// process into its group only in releases that need a newer Rust.
fn container_room() -> Option<u64> {
    let groups = std::fs::read_to_string("/proc/self/cgroup").ok()?;
    let rooms = groups.lines().filter_map(|line| {
        let (root, group, limit, used) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => ("/sys/fs/cgroup", group, "memory.max", "anon "),
            [_, "memory", group] => ("/sys/fs/cgroup/memory", group, "memory.limit_in_bytes", "total_rss "),
            _ => return None,
        };
        let room = |group: &Path| {
            let read = |name| std::fs::read_to_string(Path::new(root).join(group).join(name)).ok();
            let used = read("memory.stat")?.lines().find_map(|line| line.strip_prefix(used)?.parse().ok()).unwrap_or(0);
            Some(read(limit)?.trim().parse::<u64>().ok()?.saturating_sub(used))
        };
        Path::new(group.trim_start_matches('/')).ancestors().filter_map(room).min()
    });
    rooms.min()
}
