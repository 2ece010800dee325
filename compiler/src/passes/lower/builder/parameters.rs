//! The tensors behind a block's parameters, each entered in the inventory once.

use ftc_ir::graph::{External, Form, Note, Value};
use ftc_ir::plan::{Origin, StoredAs};
use ftc_ir::{DType, Type, op};

use super::BlockBuilder;
use crate::passes::lower::{Inventory, Tensor, Treatment};

impl BlockBuilder<'_> {
    /// A tensor of the checkpoint.
    pub(super) fn stored(&self, module: &str, part: &str, shape: &[usize], scheme: Option<op::Scheme>) -> Tensor {
        let matrices = self.stacked(&[]).iter().product();
        let treatment = match scheme {
            Some(scheme) => Treatment::Quantized(op::Quantized { scheme, matrices, rows: shape[0], cols: shape[1] }),
            None if self.policy.trains(module) => Treatment::Trained,
            None => Treatment::Frozen,
        };
        let aliases = self.policy.borrowers(module).map(|other| format!("{other}.{part}")).collect();
        let (name, shape) = (format!("{module}.{part}"), self.stacked(shape));
        Tensor {
            name,
            aliases,
            stored_as: StoredAs::default(),
            shape,
            origin: Origin::Checkpoint,
            treatment,
            is_only_looked_up: true,
        }
    }

    /// A tensor that is none of the base model's parameters.
    pub(super) fn made(&mut self, name: String, shape: &[usize], origin: Origin, treatment: Treatment) -> Value {
        let (aliases, stored_as, shape) = (Vec::new(), StoredAs::default(), self.stacked(shape));
        self.parameter(Tensor { name, aliases, stored_as, shape, origin, treatment, is_only_looked_up: true })
    }

    pub(super) fn trained(&mut self, name: String, shape: &[usize], origin: Origin) -> Value {
        self.made(name, shape, origin, Treatment::Trained)
    }

    pub(super) fn parameter(&mut self, tensor: Tensor) -> Value {
        let cols = tensor.shape[tensor.shape.len() - 1];
        let ty = Type::matrix(DType::F32, tensor.elements() / cols, cols);
        let note = Note::named(tensor.name.strip_prefix(self.module).unwrap_or(&tensor.name).trim_start_matches('.'));
        let Inventory { tensors, by_name, .. } = &mut *self.inventory;
        let index = *by_name.entry(tensor.name.clone()).or_insert_with(|| {
            tensors.push(tensor);
            tensors.len() - 1
        });
        let number = self.tensors.iter().position(|known| *known == index).unwrap_or_else(|| {
            self.tensors.push(index);
            self.tensors.len() - 1
        });
        self.graph.input(External::Parameter(number, Form::Abstract), ty, note)
    }
}
