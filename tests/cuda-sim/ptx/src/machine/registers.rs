//! A warp's registers, stored so that an instruction works on all lanes at once.

use crate::syntax::{Class, Type};

pub const WARP: usize = 32;

/// 32 bits for each lane. The bits above a narrower value mean nothing.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
pub struct Row([u32; WARP]);

#[derive(Clone, Copy)]
pub struct Register {
    pub row: u32,
    /// Whether it has 64 bits, of which the upper half is in the next row.
    pub wide: bool,
}

impl Register {
    #[inline(always)]
    pub fn upper_half(self) -> Self {
        Self { row: self.row + 1, wide: false }
    }
}

/// A Rust type that a register can be read and written as.
pub trait Value: Copy + Default + 'static {
    const TYPE: Type;
    fn decode(bits: u64) -> Self;
    fn encode(self) -> u64;
}

macro_rules! values {
    ($($rust:ty: $class:ident $width:literal, |$bits:ident| $decode:expr, |$value:ident| $encode:expr;)*) => {$(
        impl Value for $rust {
            const TYPE: Type = Type::new(Class::$class, $width);

            #[inline(always)]
            fn decode($bits: u64) -> Self {
                $decode
            }

            #[inline(always)]
            fn encode(self) -> u64 {
                let $value = self;
                $encode
            }
        }
    )*};
}

values! {
    bool: Predicate 1, |bits| bits != 0, |value| u64::from(value);
    u16: Bits 16, |bits| bits as u16, |value| u64::from(value);
    u32: Bits 32, |bits| bits as u32, |value| u64::from(value);
    u64: Bits 64, |bits| bits, |value| value;
    i16: Signed 16, |bits| bits as i16, |value| value as u64;
    i32: Signed 32, |bits| bits as i32, |value| value as u64;
    i64: Signed 64, |bits| bits as i64, |value| value as u64;
    f32: Float 32, |bits| f32::from_bits(bits as u32), |value| u64::from(value.to_bits());
    f64: Float 64, |bits| f64::from_bits(bits), |value| value.to_bits();
}

/// `std::array::from_fn` over the lanes, in a form that is always inlined and so can be vectorized.
#[inline(always)]
pub fn each_lane<T: Copy + Default>(mut value: impl FnMut(usize) -> T) -> [T; WARP] {
    let mut values = [T::default(); WARP];
    for (lane, slot) in values.iter_mut().enumerate() {
        *slot = value(lane);
    }
    values
}

/// The lanes whose bits are set.
#[inline(always)]
pub fn lanes(mut mask: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| mask.trailing_zeros() as usize);
        mask &= mask.wrapping_sub(1);
        lane
    })
}

pub struct Registers<'a> {
    pub rows: &'a mut [Row],
    /// The lanes that execute the instruction. Writes leave the others alone.
    pub active: u32,
}

impl Registers<'_> {
    #[inline(always)]
    pub fn row(&self, register: Register) -> &[u32; WARP] {
        &self.rows[register.row as usize].0
    }

    #[inline(always)]
    pub fn read<T: Value>(&self, register: Register) -> [T; WARP] {
        let low = self.row(register);
        if T::TYPE.is_wide() {
            let high = self.row(register.upper_half());
            each_lane(|lane| T::decode(u64::from(high[lane]) << 32 | u64::from(low[lane])))
        } else {
            each_lane(|lane| T::decode(u64::from(low[lane])))
        }
    }

    #[inline(always)]
    pub fn write<T: Value>(&mut self, register: Register, values: [T; WARP]) {
        self.write_row(register.row, each_lane(|lane| values[lane].encode() as u32));
        if T::TYPE.is_wide() {
            self.write_row(register.row + 1, each_lane(|lane| (values[lane].encode() >> 32) as u32));
        }
    }

    /// Reads a register of either width.
    #[inline(always)]
    pub fn read_bits(&self, register: Register) -> [u64; WARP] {
        let low = self.row(register);
        if register.wide { self.read(register) } else { each_lane(|lane| u64::from(low[lane])) }
    }

    /// Writes a register of either width.
    #[inline(always)]
    pub fn write_bits(&mut self, register: Register, values: [u64; WARP]) {
        if register.wide {
            self.write(register, values);
        } else {
            self.write(register, each_lane(|lane| values[lane] as u32));
        }
    }

    /// The lanes, active or not, in which a predicate is true.
    #[inline(always)]
    pub fn mask(&self, predicate: Register) -> u32 {
        let row = self.row(predicate);
        (0..WARP).fold(0, |mask, lane| mask | (row[lane] & 1).wrapping_neg() & 1 << lane)
    }

    #[inline(always)]
    fn write_row(&mut self, row: u32, values: [u32; WARP]) {
        let (row, active) = (&mut self.rows[row as usize].0, self.active);
        if active == u32::MAX {
            *row = values;
        } else {
            // Hiding the masks keeps the compiler from turning the blend into 32 branches.
            let taken = std::hint::black_box(each_lane(|lane| (active >> lane & 1).wrapping_neg()));
            *row = each_lane(|lane| row[lane] ^ (row[lane] ^ values[lane]) & taken[lane]);
        }
    }
}
