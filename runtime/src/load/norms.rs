//! The norms that DoRA starts from.

use ftc_ir::plan::{Member, Origin};
use ftc_ir::{DType, Diagnostic, Result};

use super::{EffectiveWeights, Loader, Reader};
use crate::halves;
use crate::norms::squared_output_norms;

/// As many as `host::NORMS` has room for.
const THREADS: usize = 4;

impl<'a> Reader<'a> {
    /// The weight whose norms the parameter starts as, unless a file gives it other values.
    pub(super) fn normed_weight(self) -> Option<&'a str> {
        let Origin::OutputNorms { weight } = &self.parameter.origin else { return None };
        let is_stored = self.sources.find(self.parameter).is_some() || self.sources.assembled(self.parameter).is_some();
        (!is_stored).then_some(weight)
    }
}

impl Loader<'_, '_> {
    pub(super) fn norms(&mut self, reader: Reader, weight: &str, member: Member) -> Result<()> {
        if self.norms.0 != weight {
            self.norms = (weight.to_owned(), self.take_norms(reader, weight)?);
        }
        let (norms, group) = (self.norms.1.clone(), &self.executor.plan().groups[member.group.0]);
        if norms.len() != reader.parameter.elements() {
            return Err(Diagnostic::bug(format!("`{}` does not fit `{weight}`", reader.parameter.name)));
        }
        if group.state.is_some() || group.dtype == DType::F32 {
            return self.keep(member, &norms);
        }
        let mut bits = vec![0; norms.len()];
        halves::narrow(group.dtype, &norms, &mut bits);
        self.keep(member, &bits)
    }

    fn take_norms(&self, reader: Reader, name: &str) -> Result<Vec<f32>> {
        let plan = self.executor.plan();
        let weight = plan.parameters.iter().find(|parameter| parameter.name == name && parameter.shape.len() == 2);
        let weight = weight.ok_or_else(|| Diagnostic::bug(format!("`{name}` is no matrix of the plan")))?;
        let (shape, transposed) = (EffectiveWeights::shape(weight), plan.model.dialect.transposes(name));
        let pool = rayon::ThreadPoolBuilder::new().num_threads(THREADS.min(plan.target.thread_cap)).build();
        let squares = pool.map_err(Diagnostic::bug)?.install(|| {
            let seen = EffectiveWeights::open(plan, reader.sources, weight)?;
            squared_output_norms([shape[0], shape[1]], transposed, |first, rows| seen.read_rows(first, shape[1], rows))
        })?;
        Ok(squares.into_iter().map(|square| square.sqrt() as f32).collect())
    }
}
