//! A PTX module, whose kernels are decoded on first use.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use crate::syntax::Unit;
use crate::{Fault, FaultKind, Kernel, ptx_of_cubin};

pub struct Module {
    unit: Arc<Unit>,
    kernels: HashMap<String, OnceLock<Result<Arc<Kernel>, Fault>>>,
}

impl Module {
    pub fn parse(ptx: &str) -> Result<Self, Fault> {
        Unit::parse(ptx.to_owned()).map(Self::new)
    }

    /// Takes the PTX, and the source lines for faults, from a cubin compiled with `-lineinfo`.
    pub fn from_cubin(cubin: &[u8]) -> Result<Self, Fault> {
        Ok(Self::new(Unit { cubin: Some(cubin.to_vec()), ..Unit::parse(ptx_of_cubin(cubin)?)? }))
    }

    fn new(unit: Unit) -> Self {
        let entries = unit.functions.iter().filter(|(_, function)| function.is_entry);
        let kernels = entries.map(|(name, _)| (name.clone(), OnceLock::new())).collect();
        Self { unit: Arc::new(unit), kernels }
    }

    pub fn kernel_names(&self) -> impl Iterator<Item = &str> {
        self.kernels.keys().map(String::as_str)
    }

    /// Decodes the kernel on first use. Fails with [`FaultKind::UnknownKernel`] if there is none of that name.
    pub fn kernel(&self, name: &str) -> Result<Arc<Kernel>, Fault> {
        let unknown = || Fault::new(FaultKind::UnknownKernel, format!("the module has no kernel `{name}`"));
        self.kernels.get(name).ok_or_else(unknown)?.get_or_init(|| Kernel::new(&self.unit, name).map(Arc::new)).clone()
    }
}
