//! What an op is lowered to. Nothing here touches a device: addresses are symbolic until a step is issued.

use std::mem::offset_of;

use ftc_ir::Scalars;

use super::{Float, Module};

/// The back end's own scratch memory. It holds nothing from one op to the next.
pub const SCRATCH_BYTES: usize = 32 << 20;

/// All that varies between two replays of a graph. `common.cuh` declares the same struct.
#[derive(Clone, Copy, Debug, Default, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct DeviceScalars {
    /// Kernels derive Adam's corrections from it.
    pub step: u64,
    pub tokens: u32,
    pub scored: u32,
    pub loss_weight: f32,
    pub learning_rate: f32,
    pub gradient_scale: f32,
    pub shard: u32,
    /// Kernels set it on meeting an index that points outside what it indexes, and never clear it.
    pub bad_index: u32,
    pub padding: u32,
}

impl DeviceScalars {
    /// The leading bytes, which kernels only read. Uploading just these keeps the flag.
    pub const SETTINGS_BYTES: usize = offset_of!(Self, bad_index);
}

impl From<Scalars> for DeviceScalars {
    fn from(scalars: Scalars) -> Self {
        let Scalars { extent, loss_weight, step, learning_rate, gradient_scale, shard, .. } = scalars;
        let [tokens, scored, shard] = [extent.tokens, extent.scored, shard].map(|count| count as u32);
        Self { step, tokens, scored, loss_weight, learning_rate, gradient_scale, shard, bad_index: 0, padding: 0 }
    }
}

/// Each starts on a multiple of `ftc_ir::ALIGNMENT` bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Base {
    Input(usize),
    Output(usize),
    /// The op's `workspace` bytes, for a capacity that holds the bucket.
    Workspace,
    /// [`SCRATCH_BYTES`] bytes.
    Scratch,
    /// A [`DeviceScalars`].
    Scalars,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    pub base: Base,
    /// In bytes.
    pub offset: usize,
}

impl Address {
    pub const fn plus(self, bytes: usize) -> Self {
        Self { base: self.base, offset: self.offset + bytes }
    }
}

impl From<Base> for Address {
    fn from(base: Base) -> Self {
        Self { base, offset: 0 }
    }
}

/// A kernel's parameter, or a field of one.
#[derive(Clone, Debug, PartialEq)]
pub enum Argument {
    /// Null if `None`.
    Pointer(Option<Address>),
    /// Any 4-byte value.
    Word(u32),
    /// Any 8-byte value.
    Long(u64),
    /// A struct or an array, laid out as C would.
    Record(Vec<Argument>),
}

impl Argument {
    fn alignment(&self) -> usize {
        match self {
            Self::Word(_) => 4,
            Self::Pointer(_) | Self::Long(_) => 8,
            Self::Record(fields) => fields.iter().map(Self::alignment).max().unwrap_or(1),
        }
    }

    fn append(&self, bytes: &mut Vec<u8>, locate: &impl Fn(Base) -> u64) {
        let align = |bytes: &mut Vec<u8>| bytes.resize(bytes.len().next_multiple_of(self.alignment()), 0);
        align(bytes);
        match self {
            Self::Pointer(address) => {
                bytes.extend(address.map_or(0, |at| locate(at.base) + at.offset as u64).to_le_bytes());
            }
            Self::Word(word) => bytes.extend(word.to_le_bytes()),
            Self::Long(long) => bytes.extend(long.to_le_bytes()),
            Self::Record(fields) => fields.iter().for_each(|field| field.append(bytes, locate)),
        }
        align(bytes);
    }
}

/// What a step does when the pass fills its bucket, and is one record.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Work {
    /// In matrix products.
    pub flops: f64,
    /// To and from device memory, counting each operand once.
    pub bytes: f64,
}

/// One kernel launch. No dimension of its grid is 0.
#[derive(Clone, Debug, PartialEq)]
pub struct Launch {
    pub module: Module,
    pub entry: &'static str,
    pub grid: [u32; 3],
    /// Blocks have one dimension.
    pub threads: u32,
    /// Dynamic shared memory. It is the same for every launch of an entry.
    pub shared_bytes: u32,
    pub arguments: Vec<Argument>,
    pub work: Work,
}

impl Launch {
    /// The bytes of each parameter, given the device address of each base.
    pub fn parameters(&self, locate: impl Fn(Base) -> u64) -> Vec<Vec<u8>> {
        let bytes = |argument: &Argument| {
            let mut bytes = Vec::new();
            argument.append(&mut bytes, &locate);
            bytes
        };
        self.arguments.iter().map(bytes).collect()
    }
}

/// A factor of a [`LibraryGemm`]: a row-major matrix, or the transpose of one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Factor {
    pub address: Address,
    /// Elements from one stored row to the next.
    pub pitch: usize,
    pub transposed: bool,
}

/// `out[m, n] = addend + scale · lhs[m, k] · rhs[k, n]`, all row-major, summed in true f32. No size is 0.
///
/// Addresses are only sure to be aligned to an element, where their offset says so.
#[derive(Clone, Debug, PartialEq)]
pub struct LibraryGemm {
    pub m: usize,
    pub n: usize,
    pub k: usize,
    /// The type of both factors.
    pub operands: Float,
    /// The type of `out` and `addend`: that of the factors, or f32.
    pub result: Float,
    pub lhs: Factor,
    pub rhs: Factor,
    pub scale: f32,
    /// It has the pitch of `out`, and may be `out`.
    pub addend: Option<Address>,
    pub out: Address,
    pub out_pitch: usize,
    pub work: Work,
    /// The same product on our own GEMM, for when the library is absent or declines.
    pub fallback: Vec<Launch>,
}

/// An op's steps run in order on one stream.
#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    Kernel(Launch),
    Library(LibraryGemm),
}

impl Step {
    pub const fn name(&self) -> &'static str {
        match self {
            Self::Kernel(launch) => launch.entry,
            Self::Library(_) => "cublaslt",
        }
    }

    pub const fn work(&self) -> Work {
        match self {
            Self::Kernel(Launch { work, .. }) | Self::Library(LibraryGemm { work, .. }) => *work,
        }
    }

    /// What runs if no library does.
    pub fn launches(&self) -> &[Launch] {
        match self {
            Self::Kernel(launch) => std::slice::from_ref(launch),
            Self::Library(gemm) => &gemm.fallback,
        }
    }
}
