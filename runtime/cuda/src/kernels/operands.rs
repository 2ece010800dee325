//! An op's operands on the device, and the parts that its launches are put together from.

use std::mem::offset_of;

use ftc_ir::Extent;
use ftc_ir::op::Dropout;

use super::{Address, Argument, Base, DeviceScalars, Family, Float, Launch, Module, Shape, Step, Variants, Work};

/// The most threads in a block of a kernel that sweeps memory.
pub(super) const SWEEP_THREADS: usize = 256;

/// A kernel's arguments, or the fields of one, in order.
macro_rules! arguments {
    ($($value:expr),* $(,)?) => { vec![$($crate::kernels::Argument::from($value)),*] };
}
pub(super) use arguments;

macro_rules! conversions {
    ($($ty:ty: |$value:ident| $argument:expr;)*) => {
        $(impl From<$ty> for Argument {
            fn from($value: $ty) -> Self {
                $argument
            }
        })*
    };
}

conversions! {
    u32: |word| Self::Word(word);
    usize: |count| Self::Word(narrowed(count));
    bool: |flag| Self::Word(flag.into());
    f32: |real| Self::Word(real.to_bits());
    u64: |long| Self::Long(long);
    f64: |real| Self::Long(real.to_bits());
    Base: |base| Self::Pointer(Some(base.into()));
    Address: |address| Self::Pointer(Some(address));
    Option<Address>: |address| Self::Pointer(address);
    Tensor: |tensor| tensor.address.into();
    Option<Tensor>: |tensor| tensor.map(|tensor| tensor.address).into();
    Vec<Argument>: |fields| Self::Record(fields);
    Rows: |rows| arguments![rows.count, rows.first, rows.room, rows.each].into();
    Mask: |mask| arguments![mask.keys, mask.op.site, mask.block, mask.op.threshold(), mask.op.scale()].into();
}

/// Row counts, widths and grids have 32 bits; only offsets and flat lengths have 64.
pub(super) fn narrowed(count: usize) -> u32 {
    u32::try_from(count).expect("a tensor that fits a device has fewer than 2^32 rows and columns")
}

/// An array of which the kernel reads only the given items, and those are not none.
pub(super) fn padded_array(mut items: Vec<Argument>, len: usize) -> Argument {
    items.resize(len, items[0].clone());
    items.into()
}

pub(super) fn scalar(offset: usize) -> Address {
    Address::from(Base::Scalars).plus(offset)
}

/// `Rows` in `common.cuh`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Rows {
    /// Where the device has the count, unless all the rows are live.
    pub count: Option<Address>,
    pub first: usize,
    pub room: usize,
    /// The rows for each one that is counted.
    pub each: usize,
}

impl Rows {
    pub const fn fixed(room: usize) -> Self {
        Self { count: None, first: 0, room, each: 1 }
    }
}

/// `Dropout` in `common.cuh`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Mask {
    op: Dropout,
    keys: Option<Address>,
    block: u32,
}

impl Mask {
    pub fn none() -> Self {
        Self { op: Dropout { rate: 0.0.into(), site: 0 }, keys: None, block: 0 }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Tensor {
    pub address: Address,
    pub rows: Rows,
    pub cols: usize,
    /// Elements from one row to the next.
    pub pitch: usize,
    pub dtype: ftc_ir::DType,
}

impl Tensor {
    pub fn new(base: Base, shape: impl Into<Shape>, bucket: Extent) -> Self {
        let Shape { ty, first, pitch, first_row } = shape.into();
        let count = match ty.rows {
            ftc_ir::Rows::Tokens | ftc_ir::Rows::Routed(_) => Some(scalar(offset_of!(DeviceScalars, tokens))),
            ftc_ir::Rows::Scored => Some(scalar(offset_of!(DeviceScalars, scored))),
            ftc_ir::Rows::Fixed(_) => None,
        };
        let each = if let ftc_ir::Rows::Routed(k) = ty.rows { k } else { 1 };
        let rows = Rows { count, first: count.map_or(0, |_| first_row), room: bucket.rows(ty.rows), each };
        Self { address: Address::from(base).plus(first * ty.dtype.size()), rows, cols: ty.cols, pitch, dtype: ty.dtype }
    }

    /// `Strided` in `common.cuh`.
    pub fn strided(self) -> Argument {
        arguments![self, self.pitch - self.cols].into()
    }

    pub fn float(self) -> Float {
        Float::of(self.dtype)
    }

    pub const fn elements(self) -> usize {
        self.rows.room * self.cols
    }

    pub const fn bytes(self) -> usize {
        self.elements() * self.dtype.size()
    }

    /// At most `len` rows, from row `first` on.
    pub fn window(self, first: usize, len: usize) -> Self {
        let rows = Rows { first: self.rows.first + first, room: len.min(self.rows.room - first), ..self.rows };
        Self { address: self.address.plus(first * self.pitch * self.dtype.size()), rows, ..self }
    }
}

#[derive(Clone)]
pub(super) struct OpOperands {
    pub inputs: Vec<Tensor>,
    pub outputs: Vec<Tensor>,
    pub block: u32,
    pub variants: Variants,
}

impl OpOperands {
    pub fn new(inputs: &[Shape], outputs: &[Shape], bucket: Extent, block: u32, variants: &Variants) -> Self {
        let tensors = |shapes: &[Shape], base: fn(usize) -> Base| {
            shapes.iter().enumerate().map(|(index, &shape)| Tensor::new(base(index), shape, bucket)).collect()
        };
        let (inputs, outputs) = (tensors(inputs, Base::Input), tensors(outputs, Base::Output));
        Self { inputs, outputs, block, variants: variants.clone() }
    }

    /// What an op moves if it reads each operand and writes each result once.
    pub fn bytes(&self) -> usize {
        self.inputs.iter().chain(&self.outputs).map(|tensor| tensor.bytes()).sum()
    }

    pub fn mask(&self, dropout: Option<Dropout>, keys: Option<&Tensor>) -> Mask {
        let mask = |(op, keys): (Dropout, &Tensor)| Mask { op, keys: Some(keys.address), block: self.block };
        dropout.zip(keys).map_or_else(Mask::none, mask)
    }
}

/// The grid of a kernel that sweeps memory.
#[derive(Clone, Copy)]
pub(super) struct Sweep {
    pub float: Float,
    pub blocks: [usize; 2],
    pub threads: usize,
}

impl Sweep {
    pub const fn new(float: Float, blocks: usize) -> Self {
        Self { float, blocks: [blocks, 1], threads: SWEEP_THREADS }
    }

    /// The vectors that `by_width` cuts a row into.
    pub const fn vectors(cols: usize, width: usize) -> usize {
        if cols.is_multiple_of(width) { cols / width } else { cols }
    }

    /// A thread for each vector.
    pub fn flat(x: Tensor) -> Self {
        Self::new(x.float(), (x.rows.room * Self::vectors(x.cols, x.float().vector())).div_ceil(SWEEP_THREADS))
    }

    /// A block for each row, in which a thread has about four vectors under way.
    pub fn by_rows(x: Tensor) -> Self {
        let threads = (Self::vectors(x.cols, x.float().vector()) / 4).next_multiple_of(32).clamp(32, SWEEP_THREADS);
        Self { threads, ..Self::new(x.float(), x.rows.room) }
    }

    pub fn launch(self, entry: &'static str, arguments: Vec<Argument>, bytes: usize) -> Step {
        self.launch_in(Family::Sweeps, entry, arguments, bytes)
    }

    pub fn launch_in(self, family: Family, entry: &'static str, arguments: Vec<Argument>, bytes: usize) -> Step {
        Step::Kernel(Launch {
            module: Module { family, float: self.float },
            entry,
            grid: [narrowed(self.blocks[0]), narrowed(self.blocks[1]), 1],
            threads: narrowed(self.threads),
            shared_bytes: 0,
            arguments,
            work: Work { flops: 0.0, bytes: bytes as f64 },
        })
    }
}

/// `Cap` in `common.cuh`.
pub(super) fn cap(cap: Option<ftc_ir::Real>) -> Vec<Argument> {
    let (limit, inverse) = cap.map_or((0.0, 0.0), |cap| (cap.0, cap.0.recip()));
    arguments![limit, inverse]
}
