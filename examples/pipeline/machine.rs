//! How much memory this process can get.

use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

/// The bytes that can be had without pushing other programs out, or `None` if the system does not say.
pub(crate) fn free_memory() -> Option<u64> {
    let mut system = System::new().ok()?;
    system.refresh_memory();
    let readings = Readings {
        total: system.total_memory(),
        used: system.used_memory(),
        available: system.available_memory(),
        container_room: container_room(&mut system),
    };
    Some(readings.free())
}

struct Readings {
    total: u64,
    used: u64,
    available: u64,
    container_room: Option<u64>,
}

impl Readings {
    /// macOS counts other programs' active pages as available, since it could compress them. It counts them as used too.
    fn free(&self) -> u64 {
        let unused = self.total.saturating_sub(self.used);
        unused.min(self.available).min(self.container_room.unwrap_or(u64::MAX))
    }
}

/// The room under the limit of this process's control group. Cached files give way, so they do not count against it.
fn container_room(system: &mut System) -> Option<u64> {
    let process = sysinfo::get_current_pid().ok()?;
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[process]), false, ProcessRefreshKind::nothing());
    let limits = system.process(process)?.cgroup_limits()?;
    Some(limits.total_memory.saturating_sub(limits.rss))
}

#[cfg(test)]
mod tests {
    use super::Readings;

    #[test]
    fn other_programs_active_pages_are_not_free() {
        let busy_mac = Readings { total: 64, used: 40, available: 56, container_room: None };
        assert_eq!(busy_mac.free(), 24);
        assert_eq!(Readings { container_room: Some(8), ..busy_mac }.free(), 8);
    }
}
