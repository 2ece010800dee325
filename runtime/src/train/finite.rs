//! Tracks down values that are not finite. All ranks search together, and all give the same answer.

use bytemuck::cast_slice_mut;
use ftc_ir::plan::{Storage, host};
use ftc_ir::{Diagnostic, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::passes::Passes;
use crate::batch::Batch;
use crate::device::{BufferAccess, Executor, Fault};
use crate::window::{Window, runs};

/// The least of the ranks' findings, and the first rank that has it.
fn earliest<T: Ord + Serialize + DeserializeOwned>(executor: &Executor, mine: Option<T>) -> Result<Option<(T, usize)>> {
    let messages = executor.collectives().exchange(&serde_json::to_vec(&mine).map_err(Diagnostic::bug)?)?;
    let findings = messages.iter().map(|message| serde_json::from_slice::<Option<T>>(message).map_err(Diagnostic::bug));
    let findings = findings.collect::<Result<Vec<_>>>()?;
    Ok(findings.into_iter().zip(0..).filter_map(|(finding, rank)| Some((finding?, rank))).min())
}

/// Names the earliest bad op of any rank, given this rank's audits of the programs that all ran.
fn blame(executor: &Executor, audits: Vec<Option<Fault>>) -> Result<String> {
    let mine = audits.into_iter().enumerate().find_map(|(run, fault)| Some((run, fault?)));
    let Some(((_, fault), rank)) = earliest(executor, mine)? else {
        return Ok("no single op overflows, but a sum over the ranks does".to_owned());
    };
    let rank = if executor.plan().target.ranks > 1 { format!(" on rank {rank}") } else { String::new() };
    Ok(format!("the first bad op{rank} is {}", fault.description))
}

/// Runs a step again, up to its update, to find where it goes wrong.
pub fn blame_step(executor: &mut Executor, batch: &mut Batch, passes: &Passes) -> Result<String> {
    let mut audits = vec![executor.audit(|programs| &programs.prepare, passes.scalars())?];
    passes.each(executor, batch, |executor, scalars| {
        executor.audit(|programs| &programs.train, scalars).map(|fault| audits.push(fault))
    })?;
    audits.push(executor.audit(|programs| &programs.reduce, passes.scalars())?);
    blame(executor, audits)
}

pub fn blame_evaluation(executor: &mut Executor, batch: &mut Batch, passes: &Passes) -> Result<String> {
    let mut audits = Vec::new();
    passes.each(executor, batch, |executor, scalars| {
        executor.audit(|programs| &programs.score, scalars).map(|fault| audits.push(fault))
    })?;
    blame(executor, audits)
}

/// The first parameter whose masters an update has spoiled, as one can even from finite gradients.
pub fn spoiled_parameter<'p>(executor: &Executor<'p>) -> Result<Option<&'p str>> {
    const CHUNK: usize = host::STAGING / 128;
    let (plan, mut values) = (executor.plan(), vec![0f32; CHUNK]);
    let mut mine = None;
    'search: for (index, parameter) in plan.parameters.iter().enumerate() {
        let (&Storage::Dense(member), true) = (&parameter.storage, parameter.trainable) else { continue };
        let window = Window::of(plan, member, parameter.elements(), executor.shard());
        for chunk in runs(window.held.clone(), CHUNK) {
            let values = &mut values[..chunk.len()];
            executor.read(window.buffer, window.offset(chunk.start), cast_slice_mut(values))?;
            // With no early exit, the loop vectorizes.
            if values.iter().fold(false, |spoiled, value| spoiled | !value.is_finite()) {
                mine = Some(index);
                break 'search;
            }
        }
    }
    Ok(earliest(executor, mine)?.map(|(index, _)| plan.parameters[index].name.as_str()))
}
