//! Runs the work that treats each token by itself, such as an MLP, on one tile of the tokens after another. Its
//! temporaries then need room for only one tile, however long the pass.

use std::collections::{BTreeMap, BTreeSet};

use ftc_ir::graph::Value;
use ftc_ir::op::Effect;
use ftc_ir::plan::{Body, Home, Operand};
use ftc_ir::{Rows, Type};

use super::siblings::Step;

/// Steps that run together: once, or for each tile.
#[derive(Debug, Default)]
pub(crate) struct Stage {
    pub steps: Vec<Step>,
    pub is_loop: bool,
}

impl Step {
    fn types(&self) -> [Vec<Type>; 2] {
        [&self.inputs, &self.outputs].map(|values| values.iter().map(|value| value.ty).collect())
    }

    fn runs_in_tiles(&self) -> bool {
        let [inputs, results] = self.types();
        self.op.runs_in_tiles(&inputs, &results)
    }

    fn has_no_tokens(&self) -> bool {
        self.types().concat().iter().all(|ty| matches!(ty.rows, Rows::Fixed(_)))
    }

    /// Whether it needs a result of the loop's `steps` that is whole only after the last tile.
    fn reads_a_sum_of(&self, steps: &[Step]) -> bool {
        let adds_to = |input| (0..self.outputs.len()).any(|output| self.op.overwrites(output) == Some(input));
        let is_sum = |value: &Value| value.ty.rows != Rows::Tokens && steps.iter().any(|it| it.outputs.contains(value));
        self.inputs.iter().enumerate().any(|(input, value)| is_sum(value) && !adds_to(input))
    }
}

/// Gathers neighbouring steps into loops. Work on weights or on their gradients moves out, to before or after.
pub(crate) fn stages(steps: Vec<Step>) -> Vec<Stage> {
    let mut stages = Vec::new();
    let [mut before, mut within, mut after] = <[Vec<Step>; 3]>::default();
    for step in steps {
        let reads = |steps: &[Step]| steps.iter().any(|other| step.reads_from(other));
        if step.has_no_tokens() {
            if reads(&within) || reads(&after) { &mut after } else { &mut before }.push(step);
            continue;
        }
        let is_tiled = step.runs_in_tiles();
        if !is_tiled || reads(&after) || step.reads_a_sum_of(&within) {
            stages.push(Stage { steps: std::mem::replace(&mut before, std::mem::take(&mut after)), is_loop: false });
            stages.push(Stage { steps: std::mem::take(&mut within), is_loop: true });
        }
        if is_tiled { &mut within } else { &mut before }.push(step);
    }
    stages.extend([(before, false), (within, true), (after, false)].map(|(steps, is_loop)| Stage { steps, is_loop }));
    stages
}

/// Those that one loop makes and no other stage uses.
pub(crate) fn local_values(stages: &[Stage]) -> BTreeSet<Value> {
    let mut homes = BTreeMap::new();
    for (number, stage) in stages.iter().enumerate() {
        for step in &stage.steps {
            step.inputs
                .iter()
                .for_each(|input| _ = homes.entry(*input).or_insert(None).take_if(|home| *home != number));
            homes.extend(step.outputs.iter().map(|output| (*output, stage.is_loop.then_some(number))));
        }
    }
    homes.into_iter().filter_map(|(value, home)| home.map(|_| value)).collect()
}

/// Gives each temporary that only one loop uses room for one tile, and removes the loops in which that saves nothing.
///
/// A loop that sums over the tokens stays. Its roundings would otherwise depend on what the layer recomputes.
pub(crate) fn shrink_temporaries(body: &mut Body) {
    let (mut uses, mut sums) = (BTreeMap::<Operand, [usize; 2]>::new(), BTreeSet::new());
    for (at, instruction) in body.instructions.iter().enumerate() {
        for operand in instruction.inputs.iter().chain(&instruction.outputs) {
            uses.entry(body.view(*operand).0).or_insert([at; 2])[1] = at;
        }
        let outputs = instruction.outputs.iter().enumerate();
        sums.extend(
            outputs.filter(|(output, _)| matches!(instruction.op.effect(*output), Effect::Add(..))).map(|it| *it.1),
        );
    }
    uses.retain(|operand, _| matches!(body.variables[*operand].home, Home::Frame(_)) && !sums.contains(operand));
    let (variables, instructions) = (&mut body.variables, &body.instructions);
    body.loops.retain(|own| {
        let local =
            Vec::from_iter(uses.iter().filter(|(_, ends)| ends.iter().all(|at| own.contains(at))).map(|it| *it.0));
        let saves = local.iter().any(|operand| variables[*operand].ty.rows == Rows::Tokens);
        local.into_iter().filter(|_| saves).for_each(|operand| variables[operand].home = Home::Tile(0));
        let mut results = instructions[own.clone()].iter().flat_map(|instruction| &instruction.outputs);
        saves || results.any(|result| sums.contains(result) && variables[*result].ty.rows != Rows::Tokens)
    });
}
