//! Ops that pick rows by index. Kernels check each index against the rows that exist.

use super::typing::{exactly, expect, float, indices, require, table};
use super::{Definition, Effect, Sum, Tape, Typing, settings, text};
use crate::{DType, Rows, Type};

settings! {
    /// `(table, ids) -> table[first + ids]`.
    #[derive(Default)]
    pub struct Embed {
        pub first: usize,
        /// The id whose row takes no gradient, as with PyTorch's `padding_idx`.
        pub padding: Option<u32>,
    }

    /// `(sum, dy, ids) -> sum`, with each token's `dy` added to its id's row, in token order.
    pub struct EmbedGrad(pub Embed);

    /// `(x, rows) -> x[rows]`: the tokens whose successors are scored. `rows` ascends, and may repeat.
    pub struct SelectRows;

    /// `(dy, rows) -> dx`, zero in the rows not named. A repeated row gets its f32 sum, taken in order.
    pub struct SelectRowsGrad;
}

text! {
    Embed: |op| if op.first == 0 { "embed".to_owned() } else { format!("embed<from row {}>", op.first) };
    EmbedGrad: |op| op.0.padding.map_or("embed_grad".to_owned(), |id| format!("embed_grad<but for id {id}>"));
    SelectRows: |_| "select_rows";
    SelectRowsGrad: |_| "select_rows_grad";
}

impl Definition for Embed {
    fn infer(&self, inputs: &[Type]) -> Typing {
        let [weight, ids] = exactly(inputs)?;
        require(self.first < table("the table", weight)?, "the first row is past the table")?;
        expect("the ids", ids, indices(Rows::Tokens))?;
        Ok(vec![Type { rows: Rows::Tokens, ..weight }])
    }

    fn takes_from_host(&self, input: usize) -> bool {
        input == 0
    }

    fn is_tokenwise(&self, _inputs: &[Type]) -> bool {
        true
    }

    fn gradient(&self, tape: &mut dyn Tape) -> Option<()> {
        tape.accumulate(0, EmbedGrad(*self), &[tape.grad_output(), tape.inputs()[1]]);
        Some(())
    }
}

impl Definition for EmbedGrad {
    fn infer(&self, inputs: &[Type]) -> Typing {
        let [sum, dy, ids] = exactly(inputs)?;
        expect("the gradient sum", sum, Type::matrix(DType::F32, table("the gradient sum", sum)?, dy.cols))?;
        require(float("dy", dy)?.rows == Rows::Tokens, "dy needs a row for each token")?;
        self.0.infer(&[sum, ids])?;
        Ok(vec![sum])
    }

    fn effect(&self, _output: usize) -> Effect {
        Effect::Add(0, Sum::Gradient)
    }
}

fn move_rows(inputs: &[Type], from: Rows, to: Rows) -> Typing {
    let [x, rows] = exactly(inputs)?;
    expect("the operand", float("the operand", x)?, Type { rows: from, ..x })?;
    expect("the row numbers", rows, indices(Rows::Scored))?;
    Ok(vec![Type { rows: to, ..x }])
}

impl Definition for SelectRows {
    fn infer(&self, inputs: &[Type]) -> Typing {
        move_rows(inputs, Rows::Tokens, Rows::Scored)
    }

    fn gradient(&self, tape: &mut dyn Tape) -> Option<()> {
        tape.derive(0, SelectRowsGrad, &[tape.grad_output(), tape.inputs()[1]]);
        Some(())
    }
}

impl Definition for SelectRowsGrad {
    fn infer(&self, inputs: &[Type]) -> Typing {
        move_rows(inputs, Rows::Scored, Rows::Tokens)
    }

    fn gradient(&self, tape: &mut dyn Tape) -> Option<()> {
        tape.derive(0, SelectRows, &[tape.grad_output(), tape.inputs()[1]]);
        Some(())
    }
}
