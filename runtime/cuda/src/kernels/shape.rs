//! How an operand lies at its address: whole, or as some columns of a wider matrix.

use std::ops::Range;

use ftc_ir::op::{Op, Position};
use ftc_ir::plan::Home;
use ftc_ir::{Extent, Rows, Type};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub ty: Type,
    pub first: usize,
    /// The columns of the wider matrix.
    pub pitch: usize,
    /// In a loop, the token that its first row is.
    pub first_row: usize,
}

impl Shape {
    /// For checks: an op's operands and results. With `views`, all that may be one has columns to spare on both sides.
    pub fn all(op: &Op, [inputs, outputs]: [&[Type]; 2], views: bool) -> [Vec<Self>; 2] {
        let shape = |ty: Type, at| {
            let is_view = views && ty.dtype.is_float() && ty.rows == Rows::Tokens && op.takes_view(at);
            // No two neighbours have one pitch, so a kernel cannot take one for another.
            let (Position::Input(number) | Position::Output(number)) = at;
            let spare = 2 + 2 * (number % 3) + usize::from(at == Position::Output(number));
            let pitch = ty.cols.next_multiple_of(Home::VIEW_GRAIN) + spare * Home::VIEW_GRAIN;
            if is_view { Self { ty, first: Home::VIEW_GRAIN, pitch, first_row: 0 } } else { ty.into() }
        };
        let each = |types: &[Type], at: fn(usize) -> Position| {
            types.iter().enumerate().map(|(number, ty)| shape(*ty, at(number))).collect()
        };
        [each(inputs, Position::Input), each(outputs, Position::Output)]
    }

    /// Of the wider matrix.
    pub const fn bytes(self, extent: Extent) -> usize {
        Type { cols: self.pitch, ..self.ty }.bytes(extent)
    }

    /// The bytes of a row that are the operand's, and the length of a row.
    const fn row_bytes(self) -> (Range<usize>, usize) {
        let size = self.ty.dtype.size();
        (self.first * size..(self.first + self.ty.cols) * size, self.pitch * size)
    }

    /// The wider matrix, with these as the operand's rows and `filler` around them.
    pub fn spread(self, rows: &[u8], filler: u8) -> Vec<u8> {
        let (own, len) = self.row_bytes();
        let mut wide = vec![filler; rows.len() / own.len() * len];
        wide.chunks_mut(len).zip(rows.chunks(own.len())).for_each(|(to, row)| to[own.clone()].copy_from_slice(row));
        wide
    }

    /// Undoes [`Self::spread`], unless the filler has changed.
    pub fn gather(self, wide: &[u8], filler: u8) -> Option<Vec<u8>> {
        let (own, len) = self.row_bytes();
        let is_clean = |row: &[u8]| row[..own.start].iter().chain(&row[own.end..]).all(|byte| *byte == filler);
        wide.chunks(len).all(is_clean).then(|| Vec::from_iter(wide.chunks(len).map(|row| &row[own.clone()])).concat())
    }
}

impl From<Type> for Shape {
    fn from(ty: Type) -> Self {
        Self { ty, first: 0, pitch: ty.cols, first_row: 0 }
    }
}
