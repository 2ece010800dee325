//! Checks that the ops' typing rules are written in. Kernels trust whatever passes them.

use crate::{DType, Rows, Type};

pub(super) fn require(holds: bool, otherwise: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(otherwise.to_owned()) }
}

pub(super) fn exactly<const N: usize>(inputs: &[Type]) -> Result<[Type; N], String> {
    inputs.try_into().map_err(|_| format!("takes {N} operands, not {}", inputs.len()))
}

/// `N` operands, and one more if `extra`.
pub(super) fn with_optional<const N: usize>(inputs: &[Type], extra: bool) -> Result<([Type; N], Option<Type>), String> {
    if inputs.len() != N + usize::from(extra) {
        return Err(format!("takes {} operands, not {}", N + usize::from(extra), inputs.len()));
    }
    Ok((exactly(&inputs[..N])?, inputs.get(N).copied()))
}

pub(super) fn expect(role: &str, found: Type, wanted: Type) -> Result<(), String> {
    if found == wanted { Ok(()) } else { Err(format!("{role} is {found}, not {wanted}")) }
}

pub(super) fn float(role: &str, found: Type) -> Result<Type, String> {
    if found.dtype.is_float() { Ok(found) } else { Err(format!("{role} is {found}, not a float")) }
}

/// A float matrix with a fixed number of rows, which is returned.
pub(super) fn table(role: &str, found: Type) -> Result<usize, String> {
    match float(role, found)?.rows {
        Rows::Fixed(rows) if rows > 0 => Ok(rows),
        _ => Err(format!("{role} is {found}, which has no fixed number of rows")),
    }
}

pub(super) const fn indices(rows: Rows) -> Type {
    Type::new(DType::Index, rows, 1)
}

/// The table of each expert's rows. Returns the number of experts.
pub(super) fn spans(found: Type) -> Result<usize, String> {
    expect("the spans", found, Type::vector(DType::Route, found.cols.clamp(2, super::RouterTopK::MAX_EXPERTS + 1)))?;
    Ok(found.cols - 1)
}

pub(super) fn check_cap(cap: Option<crate::Real>) -> Result<(), String> {
    require(cap.is_none_or(|cap| cap.is_normal() && cap.0 > 0.0), "the cap is not a positive number")
}
