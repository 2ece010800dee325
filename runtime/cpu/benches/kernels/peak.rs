//! The most arithmetic that one core can do: a loop of an ISA's multiply-and-add alone.

use ftc_cpu::Isa;
use ftc_ir::DType;

#[cfg(not(target_arch = "x86_64"))]
pub fn flops_per_second(_level: Isa, _dtype: DType) -> Option<f64> {
    None
}

/// `None` for an ISA with no one such instruction. The ISA is available.
#[cfg(target_arch = "x86_64")]
pub fn flops_per_second(isa: Isa, dtype: DType) -> Option<f64> {
    use std::arch::asm;
    use std::time::Duration;

    const ROUNDS: usize = 100_000;
    /// Twelve independent sums keep every unit busy.
    macro_rules! rate {
        ($instruction:literal, $register:literal, $flops:expr) => {{
            // SAFETY: the ISA has the instruction, and the loop touches only registers that it declares.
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
    match isa {
        Isa::Avx2 => rate!("vfmadd231ps", "ymm", 16),
        Isa::Avx512Bf16 if dtype == DType::Bf16 => rate!("vdpbf16ps", "zmm", 64),
        Isa::Avx512 | Isa::Avx512Bf16 => rate!("vfmadd231ps", "zmm", 32),
        Isa::Portable | Isa::EmulatedAvx512 | Isa::EmulatedAvx512Bf16 => None,
    }
}
