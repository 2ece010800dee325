//! Numbers as people read them.

/// `1.50 GiB`.
pub fn bytes(count: usize) -> String {
    const UNITS: [&str; 5] = ["KiB", "MiB", "GiB", "TiB", "PiB"];
    if count < 1024 {
        return format!("{count} B");
    }
    let unit = (count.ilog2() as usize / 10).min(UNITS.len());
    let value = count as f64 / (1u64 << (10 * unit)) as f64;
    format!("{value:.*} {}", if value < 100.0 { 2 } else { 1 }, UNITS[unit - 1])
}

/// `134,515,008`.
pub fn count(number: usize) -> String {
    match number {
        0..1000 => number.to_string(),
        _ => format!("{},{:03}", count(number / 1000), number % 1000),
    }
}

/// `1 record`, `2,048 records`.
pub fn plural(number: usize, noun: &str) -> String {
    let ending = match number {
        1 => "",
        _ if noun.ends_with('s') => "es",
        _ => "s",
    };
    format!("{} {noun}{ending}", count(number))
}

/// `350 ms`, `12.5 s`, `3 min 20 s`, `2 h 05 min`.
pub fn duration(seconds: f64) -> String {
    let whole = seconds.round() as u64;
    match whole {
        _ if seconds > 0.0 && seconds < 1e-3 => format!("{:.0} µs", seconds * 1e6),
        _ if seconds < 1.0 => format!("{:.0} ms", seconds * 1e3),
        0..60 => format!("{seconds:.1} s"),
        60..3600 => format!("{} min {:02} s", whole / 60, whole % 60),
        _ => format!("{} h {:02} min", whole / 3600, whole % 3600 / 60),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_read_naturally() {
        assert_eq!([bytes(1023), bytes(1536), bytes(300 << 30)], ["1023 B", "1.50 KiB", "300.0 GiB"]);
        assert_eq!([count(999), count(134_015_008)], ["999", "134,015,008"]);
        assert_eq!([plural(1, "pass"), plural(2, "pass"), plural(0, "step")], ["1 pass", "2 passes", "0 steps"]);
        assert_eq!([duration(0.35), duration(200.0), duration(7500.0)], ["350 ms", "3 min 20 s", "2 h 05 min"]);
    }
}
