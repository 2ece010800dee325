//! PTX's types and state spaces.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Predicate,
    Bits,
    Unsigned,
    Signed,
    Float,
    BFloat,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Type {
    pub class: Class,
    /// The whole width, of both halves if packed.
    pub bits: u32,
    /// Whether it is `f16x2` or `bf16x2`.
    pub packed: bool,
}

impl Type {
    pub const PRED: Self = Self::new(Class::Predicate, 1);
    pub const B32: Self = Self::new(Class::Bits, 32);
    pub const B64: Self = Self::new(Class::Bits, 64);
    pub const U32: Self = Self::new(Class::Unsigned, 32);
    pub const S32: Self = Self::new(Class::Signed, 32);
    pub const F16: Self = Self::new(Class::Float, 16);
    pub const BF16: Self = Self::new(Class::BFloat, 16);
    pub const F32: Self = Self::new(Class::Float, 32);
    pub const F64: Self = Self::new(Class::Float, 64);

    pub const fn new(class: Class, bits: u32) -> Self {
        Self { class, bits, packed: false }
    }

    pub fn parse(name: &str) -> Option<Self> {
        Some(match name {
            "pred" => Self::PRED,
            "f16" => Self::F16,
            "bf16" => Self::BF16,
            "f32" => Self::F32,
            "f64" => Self::F64,
            "f16x2" => Self { class: Class::Float, bits: 32, packed: true },
            "bf16x2" => Self { class: Class::BFloat, bits: 32, packed: true },
            _ => {
                let (class, bits) = name.split_at_checked(1)?;
                let class = match class {
                    "b" => Class::Bits,
                    "u" => Class::Unsigned,
                    "s" => Class::Signed,
                    _ => return None,
                };
                Self::new(class, bits.parse().ok().filter(|bits| matches!(bits, 8 | 16 | 32 | 64))?)
            }
        })
    }

    pub fn bytes(self) -> usize {
        self.bits.div_ceil(8) as usize
    }

    pub fn is_wide(self) -> bool {
        self.bits == 64
    }

    pub fn is_signed(self) -> bool {
        self.class == Class::Signed
    }

    pub fn is_float(self) -> bool {
        matches!(self.class, Class::Float | Class::BFloat)
    }

    /// The type of one half of a packed type, or the type itself.
    pub fn element(self) -> Self {
        if self.packed { Self::new(self.class, 16) } else { self }
    }

    /// Extends the low bits of `value` by zeros or by their sign.
    #[inline(always)]
    pub fn extend(self, value: u64) -> u64 {
        let sign = u64::from(self.is_signed()) << (self.bits - 1);
        ((value & u64::MAX >> (64 - self.bits)) ^ sign).wrapping_sub(sign)
    }

    /// The integer that the low bits of `value` stand for.
    pub fn integer(self, value: u64) -> i128 {
        if self.is_signed() { i128::from(self.extend(value) as i64) } else { i128::from(self.extend(value)) }
    }

    pub fn saturate(self, value: i128) -> u64 {
        let limit = 1i128 << (self.bits - u32::from(self.is_signed()));
        value.clamp(if self.is_signed() { -limit } else { 0 }, limit - 1) as u64
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Space {
    Generic,
    Global,
    Shared,
    Local,
    Const,
    Param,
}

impl Space {
    pub fn parse(name: &str) -> Option<Self> {
        Some(match name {
            "global" => Self::Global,
            "shared" | "shared::cta" => Self::Shared,
            "local" => Self::Local,
            "const" => Self::Const,
            "param" => Self::Param,
            _ => return None,
        })
    }

    /// Where the space starts among generic addresses.
    pub fn window(self) -> u64 {
        match self {
            Self::Generic | Self::Global => 0,
            space => (space as u64) << 56,
        }
    }

    /// The space of a generic address, and the address within it.
    #[inline(always)]
    pub fn of_generic(address: u64) -> (Self, u64) {
        let spaces = [Self::Shared, Self::Local, Self::Const, Self::Param];
        let space = spaces.into_iter().find(|&space| address >> 56 == space as u64).unwrap_or(Self::Global);
        (space, address - space.window())
    }
}
