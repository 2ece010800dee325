//! The memory that other programs leave.

/// What this process could take without swapping, page cache included. `None` where the system does not say.
pub fn free_memory() -> Option<usize> {
    let info = std::fs::read_to_string("/proc/meminfo").ok()?;
    let available = info.lines().find_map(|line| line.strip_prefix("MemAvailable:")?.strip_suffix("kB"))?;
    Some(available.trim().parse::<usize>().ok()?.saturating_mul(1024))
}
