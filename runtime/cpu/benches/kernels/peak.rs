//! The most arithmetic that one core can do: a loop of a level's multiply-and-add alone.

use ftc_cpu::Level;
use ftc_ir::DType;

#[cfg(not(target_arch = "x86_64"))]
pub fn flops_per_second(_level: Level, _dtype: DType) -> Option<f64> {
    None
}

/// `None` for a level with no one such instruction. The level is available.
#[cfg(target_arch = "x86_64")]
pub fn flops_per_second(level: Level, dtype: DType) -> Option<f64> {
    use std::arch::asm;
    use std::time::Duration;

    const ROUNDS: usize = 100_000;
    /// Twelve independent sums keep every unit busy.
    macro_rules! rate {
        ($instruction:literal, $register:literal, $flops:expr) => {{
            // SAFETY: the level has the instruction, and the loop touches only registers that it declares.
            let run = |_| unsafe {
                asm!(
                    "vzeroall",
                    "2:",
                    ".irp sum, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11",
                    concat!($instruction, " ", $register, "\\sum, ", $register, "12, ", $register, "13"),
                    ".endr",
                    "dec rcx",
                    "jnz 2b",
                    "vzeroupper",
                    inout("rcx") ROUNDS => _,
                    clobber_abi("sysv64"),
                    options(nomem, nostack),
                );
            };
            let time = super::seconds(rustix::time::ClockId::ThreadCPUTime, Duration::from_millis(10), run);
            Some((ROUNDS * 12 * $flops) as f64 / time)
        }};
    }
    match level {
        Level::Avx2 => rate!("vfmadd231ps", "ymm", 16),
        Level::Avx512Bf16 if dtype == DType::Bf16 => rate!("vdpbf16ps", "zmm", 64),
        Level::Avx512 | Level::Avx512Bf16 => rate!("vfmadd231ps", "zmm", 32),
        Level::Portable | Level::EmulatedAvx512 | Level::EmulatedAvx512Bf16 => None,
    }
}
