//! Embeddings and heads, with rows that train for added tokens and for those that the base never learned.
//!
//! A table that trains just gets more rows. A frozen one gets rows of zeros, and a *marker* column for each: one that
//! is 1 in that row alone. The new rows themselves are a small parameter `P` that trains. Then a lookup is
//! `row + markers · P`, and the logits are `[x, x · Pᵀ] · tableᵀ`. So no op needs to know of added tokens, and the
//! frozen rows never get a gradient.

use ftc_ir::Type;
use ftc_ir::graph::Value;
use ftc_ir::op::{self, Layout, Map, Product};
use ftc_ir::plan::Origin;

use super::{BlockBuilder, Treatment};

/// Unused columns round the markers up to a multiple of this, which keeps rows aligned for tensor cores.
const MARKER_MULTIPLE: usize = 16;

#[derive(Clone, Copy)]
pub(super) struct Table {
    pub stored: Value,
    /// `P`, if `stored` has markers.
    new_rows: Option<Value>,
}

impl Table {
    /// Into the model's own columns, the markers, and the unused columns if there are any.
    fn split(self, new_rows: Value) -> op::Split {
        let (width, count) = (new_rows.ty.cols, ftc_ir::Extent::default().rows(new_rows.ty.rows));
        let widths = [width, count, self.stored.ty.cols - width - count];
        op::Split { widths: widths.into_iter().filter(|width| *width > 0).collect() }
    }
}

impl BlockBuilder<'_> {
    /// A tensor of the checkpoint with a row, or an element, for each token.
    pub(super) fn table(&mut self, module: &str, part: &str, shape: &[usize]) -> Table {
        let (mut tensor, new) = (self.stored(module, part, shape, None), &self.sizes.new_rows);
        let count = self.sizes.unlearned + new.len();
        // A LoRA on the table can teach it any token, and PEFT takes no trained rows beside one.
        if self.policy.adapts_table(module)
            || new.is_empty() && (count == 0 || shape.len() == 1 || tensor.treatment != Treatment::Frozen)
        {
            return Table { stored: self.parameter(tensor), new_rows: None };
        }
        tensor.stored_as.grown_from = Some(shape.to_vec());
        tensor.shape[0] = shape[0].max(new.end);
        let (&[_, width], Treatment::Frozen) = (shape, tensor.treatment) else {
            return Table { stored: self.parameter(tensor), new_rows: None };
        };
        tensor.shape[1] += count.next_multiple_of(MARKER_MULTIPLE);
        let origin = Origin::NewRows { table: tensor.name.clone() };
        let name = format!("{module}.{}", ftc_ir::job::Adapter::NEW_ROWS);
        Table { stored: self.parameter(tensor), new_rows: Some(self.trained(name, &[count, width], origin)) }
    }

    /// The embeddings that `rows` of the table stand for.
    pub(super) fn with_new_rows(&mut self, name: &str, rows: Value, table: Table) -> Value {
        let Some(new_rows) = table.new_rows else { return rows };
        let names = [format!("{name}.old"), format!("{name}.markers")];
        let [old, markers] = self.graph.emit_all(names, table.split(new_rows), &[rows]);
        let new = self.graph.emit(&format!("{name}.new"), Product::plain(Layout::Nn), &[markers, new_rows]);
        self.graph.emit(name, Map::add(), &[old, new])
    }

    /// What to multiply by the table for the logits of `x`.
    pub(super) fn with_new_logits(&mut self, name: &str, x: Value, table: Table) -> Value {
        let Some(new_rows) = table.new_rows else { return x };
        let split = table.split(new_rows);
        let mut parts = vec![x, self.graph.emit(&format!("{name}.new"), Product::plain(Layout::Nt), &[x, new_rows])];
        if let Some(&cols) = split.widths.get(2) {
            parts.push(self.graph.emit(&format!("{name}.unused"), op::Zero(Type { cols, ..x.ty }), &[]));
        }
        self.graph.emit(&format!("{name}.input"), op::Join(split), &parts)
    }
}
