//! The PTX inside a cubin.

use object::{Object, ObjectSection};

use crate::Fault;

/// The PTX that a cubin was assembled from, which it carries if it was compiled with `-lineinfo`.
pub fn ptx_of_cubin(cubin: &[u8]) -> Result<String, Fault> {
    let malformed = |error: object::Error| Fault::syntax(format!("not a cubin: {error}"));
    let file = object::File::parse(cubin).map_err(malformed)?;
    let section = file
        .sections()
        .find(|section| section.name().is_ok_and(|name| name.starts_with(".nv_debug_ptx_txt")))
        .ok_or_else(|| Fault::syntax("the cubin carries no PTX: compile it with -lineinfo"))?;
    // Each line is stored as a C string.
    Ok(String::from_utf8_lossy(section.data().map_err(malformed)?).replace('\0', "\n"))
}
