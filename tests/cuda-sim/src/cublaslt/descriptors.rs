//! Descriptors. Like the real ones they hold any value; what they say is judged when they are used together.

use std::ffi::c_void;

use super::call;
use crate::abi::{Handle, Out};
use crate::status::{Code, Refusal, Result, require};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Operation {
    pub compute_type: u32,
    pub scale_type: u32,
    pub pointer_mode: u32,
    /// Of A, B and C.
    pub transforms: [u32; 3],
    pub epilogue: u32,
    pub bias: u64,
    pub bias_type: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Layout {
    pub data_type: u32,
    pub order: u32,
    pub rows: u64,
    pub columns: u64,
    pub leading: i64,
    pub batches: i32,
    pub batch_stride: i64,
}

#[derive(Clone, Copy)]
pub struct Preference {
    pub max_workspace: u64,
    /// Of A, B, C and D, in bytes.
    pub alignments: [u32; 4],
}

impl Default for Preference {
    fn default() -> Self {
        Self { max_workspace: 0, alignments: [256; 4] }
    }
}

/// The value of an attribute, as the caller passes it.
struct Value(*const c_void, usize);

impl Value {
    fn get<T: Copy>(&self) -> Result<T> {
        let (size, given) = (size_of::<T>(), self.1);
        require!(!self.0.is_null(), InvalidValue, "the value is null");
        require!(given == size, InvalidValue, "the attribute has {size} bytes, not {given}");
        // SAFETY: the caller has so many bytes there, and `T` is always an integer.
        Ok(unsafe { self.0.cast::<T>().read_unaligned() })
    }
}

fn not_modelled(attribute: usize) -> Refusal {
    Code::NotSupported.because(format!("attribute {attribute} is not modelled"))
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatmulDescCreate(operation: Out<Handle>, compute_type: u32, scale_type: u32) -> u32 {
    call("cublasLtMatmulDescCreate", |mut world| {
        let created = Operation { compute_type, scale_type, epilogue: 1, ..Operation::default() };
        operation.set(world.cublaslt.operations.insert(created))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cublasLtMatmulDescSetAttribute(
    of: Handle,
    attribute: u32,
    at: *const c_void,
    bytes: usize,
) -> u32 {
    call("cublasLtMatmulDescSetAttribute", |mut world| {
        let (operation, value) = (world.cublaslt.operations.get(of)?, Value(at, bytes));
        match attribute as usize {
            0 => operation.compute_type = value.get()?,
            1 => operation.scale_type = value.get()?,
            2 => operation.pointer_mode = value.get()?,
            transform @ 3..=5 => operation.transforms[transform - 3] = value.get()?,
            7 => operation.epilogue = value.get()?,
            8 => operation.bias = value.get()?,
            26 => operation.bias_type = u32::try_from(value.get::<i32>()?).ok(),
            other => return Err(not_modelled(other)),
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatmulDescDestroy(operation: Handle) -> u32 {
    call("cublasLtMatmulDescDestroy", |mut world| world.cublaslt.operations.remove(operation).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatrixLayoutCreate(
    layout: Out<Handle>,
    data_type: u32,
    rows: u64,
    columns: u64,
    leading: i64,
) -> u32 {
    call("cublasLtMatrixLayoutCreate", |mut world| {
        let created = Layout { data_type, order: 0, rows, columns, leading, batches: 1, batch_stride: 0 };
        layout.set(world.cublaslt.layouts.insert(created))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cublasLtMatrixLayoutSetAttribute(
    of: Handle,
    attribute: u32,
    at: *const c_void,
    bytes: usize,
) -> u32 {
    call("cublasLtMatrixLayoutSetAttribute", |mut world| {
        let (layout, value) = (world.cublaslt.layouts.get(of)?, Value(at, bytes));
        match attribute as usize {
            0 => layout.data_type = value.get()?,
            1 => layout.order = value.get()?,
            2 => layout.rows = value.get()?,
            3 => layout.columns = value.get()?,
            4 => layout.leading = value.get()?,
            5 => layout.batches = value.get()?,
            6 => layout.batch_stride = value.get()?,
            other => return Err(not_modelled(other)),
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatrixLayoutDestroy(layout: Handle) -> u32 {
    call("cublasLtMatrixLayoutDestroy", |mut world| world.cublaslt.layouts.remove(layout).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatmulPreferenceCreate(preference: Out<Handle>) -> u32 {
    call("cublasLtMatmulPreferenceCreate", |mut world| {
        preference.set(world.cublaslt.preferences.insert(Preference::default()))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cublasLtMatmulPreferenceSetAttribute(
    of: Handle,
    attribute: u32,
    at: *const c_void,
    bytes: usize,
) -> u32 {
    call("cublasLtMatmulPreferenceSetAttribute", |mut world| {
        let (preference, value) = (world.cublaslt.preferences.get(of)?, Value(at, bytes));
        match attribute as usize {
            1 => preference.max_workspace = value.get()?,
            // The one algorithm here splits no sum, which every mask of reduction schemes allows.
            3 => _ = value.get::<u32>()?,
            matrix @ 5..=8 => preference.alignments[matrix - 5] = value.get()?,
            other => return Err(not_modelled(other)),
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatmulPreferenceDestroy(preference: Handle) -> u32 {
    call("cublasLtMatmulPreferenceDestroy", |mut world| world.cublaslt.preferences.remove(preference).map(drop))
}
