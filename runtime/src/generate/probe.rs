//! For tests: decoding against `score`, which reads the whole text in one pass with the kernels of training.

use ftc_ir::Extent;
use ftc_ir::plan::Port;

use super::*;
use crate::load::Sources;

/// The length of the text.
pub const TOKENS: usize = 40;
/// The lengths of the text after which the next token is asked for: a prompt of three passes, then steps of each kind.
const ASKED: [usize; 10] = [9, 10, 11, 14, 15, 31, 32, 33, 34, TOKENS];

/// For each token of the vocabulary, its log-probability after each of the lengths in `ASKED`.
fn whole_text(executor: &mut Executor, text: &[u32]) -> Result<Vec<[f32; ASKED.len()]>> {
    let scalars = Scalars { extent: Extent { tokens: TOKENS, scored: ASKED.len() }, ..Scalars::default() };
    executor.feed(Port::Ids, text)?;
    executor.feed(Port::Positions, &Vec::from_iter(0..TOKENS as u32))?;
    executor.feed(Port::Gaps, &[0; 2 * TOKENS])?;
    executor.feed(Port::ScoredRows, &ASKED.map(|len| len as u32 - 1))?;
    let mut all = vec![[0.0; ASKED.len()]; executor.plan().model.vocabulary];
    for (token, log_probs) in (0..).zip(&mut all) {
        executor.feed(Port::Targets, &[token; ASKED.len()])?;
        executor.run(|programs| &programs.score, scalars)?;
        executor.fetch([(Port::LogProbs, log_probs)])?;
    }
    Ok(all)
}

/// The most that a log-probability from decoding differs from the whole text's. The first rank has the text.
fn largest_error(executor: &mut Executor, text: &[u32]) -> Result<f32> {
    let (wanted, plan) = (whole_text(executor, text)?, executor.plan());
    let (mut read, mut logits, mut errors) = (0, vec![0.0; plan.model.vocabulary], Vec::new());
    executor.drop_caches()?;
    for (asked, len) in ASKED.into_iter().enumerate() {
        for ids in text[read..len].chunks(4) {
            let positions = Vec::from_iter((read as u32..).take(ids.len()));
            read += ids.len();
            let scored = Vec::from_iter((read == len).then_some(ids.len() as u32 - 1));
            let ports = [Port::Ids, Port::Positions, Port::CacheRows, Port::Slots, Port::ScoredRows, Port::Draws];
            let values = [ids, &positions, &positions, &vec![0; ids.len()], &scored, &[0; 3]];
            ports.into_iter().zip(values).try_for_each(|(port, values)| executor.feed(port, values))?;
            let extent = Extent { tokens: ids.len(), scored: scored.len() };
            let extent = if executor.collectives().rank() == 0 { extent } else { Extent::default() };
            executor.run(|programs| &programs.decode, Scalars { extent, is_one_reply: true, ..Scalars::default() })?;
        }
        executor.fetch([(Port::Logits, &mut logits)])?;
        let total = logits.iter().map(|logit| logit.exp()).sum::<f32>().ln();
        errors.extend(logits.iter().zip(&wanted).map(|(logit, wanted)| (logit - total - wanted[asked]).abs()));
    }
    Ok(errors.into_iter().max_by(f32::total_cmp).unwrap())
}

/// The most that a log-probability from decoding differs from the whole text's, with the plan's base model and with
/// dead memory poisoned. The plan must have room for [`TOKENS`].
pub fn decoding_error(plan: &Verified, root: &Path) -> Result<f32> {
    let options = RunOptions { poison: true, ..RunOptions::default() };
    let (threads, model) = (vec![1; plan.target.ranks], load::open_model(plan, root)?);
    let devices = LocalDevices::open(plan, threads.len(), &options, &|_| ())?;
    let sources = Sources::open(plan, &model, None, &|_| ())?;
    let errors = Cluster::join(&plan.target, true, options.stall_timeout)?.run(|collectives| {
        devices.with_executor(collectives, &threads, |mut executor| {
            load::load(&mut executor, &sources, Load::All, &|_| ())?;
            executor.run(|programs| &programs.prepare, Scalars::default())?;
            largest_error(&mut executor, &Vec::from_iter((0..TOKENS as u32).map(|at| (at * at + 3) % 47)))
        })
    })?;
    Ok(errors[0])
}
