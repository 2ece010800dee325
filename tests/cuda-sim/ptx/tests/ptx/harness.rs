//! Runs a fragment of PTX as a kernel.

use ftc_sim_ptx::{Fault, FaultKind, Memory, Module};

/// Words of input and of output.
pub const WORDS: usize = 1024;

/// A kernel around `body`, which finds these registers set:
///
/// - `%t`, the thread, and `%b`, the block;
/// - `%in` and `%out`, the buffers, and `%own_in` and `%own_out`, the thread's word in each;
/// - `%smem`, 1024 bytes of shared memory, and `%own_smem`, the thread's word in it.
pub fn kernel(declarations: &str, body: &str) -> String {
    format!(
        ".version 8.0\n.target sm_80\n.address_size 64\n{declarations}
        .visible .entry test(.param .u64 input, .param .u64 output) {{
        .reg .pred %p<4>; .reg .b16 %h<8>; .reg .b32 %r<16>, %t, %b, %smem, %own_smem;
        .reg .b64 %d<8>, %in, %out, %own_in, %own_out;
        .shared .align 16 .b8 tile[1024];
        mov.u32 %t, %tid.x; mov.u32 %b, %ctaid.x; mov.u32 %smem, tile; mad.lo.u32 %own_smem, %t, 4, %smem;
        ld.param.u64 %in, [input]; mad.wide.u32 %own_in, %t, 4, %in;
        ld.param.u64 %out, [output]; mad.wide.u32 %own_out, %t, 4, %out;
        {body}
        ret;
        }}"
    )
}

pub fn upload(memory: &mut Memory, bytes: &[u8]) -> u64 {
    let address = memory.allocate(bytes.len());
    memory.write(address, bytes).unwrap();
    address
}

pub fn words(bytes: &[u8]) -> Vec<u32> {
    bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect()
}

pub struct Device {
    pub memory: Memory,
    pub input: u64,
    pub output: u64,
}

impl Device {
    /// The input is unwritten beyond the given words. The output starts as zeros.
    pub fn new(input: &[u32]) -> Self {
        let mut memory = Memory::default();
        let (address, output) = (memory.allocate(4 * WORDS), upload(&mut memory, &[0; 4 * WORDS]));
        memory.write(address, &input.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>()).unwrap();
        Self { memory, input: address, output }
    }

    pub fn params(&self) -> Vec<u8> {
        [self.input.to_le_bytes(), self.output.to_le_bytes()].concat()
    }

    pub fn launch(&mut self, ptx: &str, blocks: u32, threads: u32) -> Result<Vec<u32>, Fault> {
        Module::parse(ptx)?.kernel("test")?.launch(
            [blocks, 1, 1],
            [threads, 1, 1],
            0,
            &self.params(),
            &mut self.memory,
        )?;
        Ok(words(self.memory.read(self.output, 4 * WORDS)?))
    }
}

/// Runs one block on the input 0, 1, … 255.
pub fn run(threads: u32, body: &str) -> Result<Vec<u32>, Fault> {
    Device::new(&Vec::from_iter(0..256)).launch(&kernel("", body), 1, threads)
}

/// Checks what each thread leaves in `%r0`.
#[track_caller]
pub fn assert_each(threads: u32, body: &str, expected: impl Fn(u32) -> u32) {
    let output =
        run(threads, &format!("{body}\nst.global.u32 [%own_out], %r0;")).unwrap_or_else(|fault| panic!("{fault}"));
    assert_eq!(output[..threads as usize], Vec::from_iter((0..threads).map(expected)), "{body}");
}

#[track_caller]
pub fn assert_fault(kind: FaultKind, threads: u32, body: &str) {
    let fault = run(threads, body).err().unwrap_or_else(|| panic!("no fault in: {body}"));
    assert_eq!(fault.kind, kind, "{fault}");
}

/// Checks that `before; cure; after` runs, and faults without the cure.
#[track_caller]
pub fn assert_cured(kind: FaultKind, threads: u32, [before, cure, after]: [&str; 3]) {
    run(threads, &format!("{before} {cure} {after}")).unwrap_or_else(|fault| panic!("{fault}"));
    assert_fault(kind, threads, &format!("{before} {after}"));
}
