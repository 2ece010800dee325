//! Checks the plain kernels of one plan, and only those that no earlier run has checked.

use std::collections::{BTreeMap, BTreeSet};

use ftc_ir::op::Map;
use ftc_ir::{DType, Diagnostic, Plan, Result};
use ftc_op_suite::{FLOATS, cases};

use super::reference::{Kernel, Trial, kernel, run_all};
use super::verdicts::Verdicts;
use crate::DeviceContext;
use crate::kernels::{Float, Step, Variants};
use crate::lowering::{all_steps, instructions};

const PASSED: &str = "passed";

pub(super) fn check_plan(
    device_context: &DeviceContext,
    plan: &Plan,
    verdicts: &Verdicts,
    note: &dyn Fn(String),
) -> Result<()> {
    let (plain, mut sources) = (Variants::new(), BTreeMap::new());
    let mut kernels = BTreeSet::from_iter(all_steps(plan, &plain).map(|step| kernel(&step)));
    for (module, _) in &kernels {
        sources.entry(module.clone()).or_insert_with(|| blake3::hash(module.source().as_bytes()));
    }
    let subject = |(module, entry): &Kernel| format!("{entry} of {}", sources[module]);
    kernels.retain(|kernel| verdicts.get(&subject(kernel)).is_none_or(|verdict| verdict != PASSED));
    if kernels.is_empty() {
        return Ok(());
    }

    note(format!("checking the plan's kernels on {}", device_context.card));
    let is_needed = |dtype: &DType| kernels.iter().any(|(module, _)| module.float == Float::of(*dtype));
    let mut trials = Vec::from_iter(FLOATS.into_iter().filter(is_needed).flat_map(|dtype| Trial::all(dtype, &plain)));
    let mut printed = BTreeSet::from_iter(
        instructions(plan).map(|(body, it, _)| (it.op.clone(), body.variables[it.outputs[0]].ty.dtype)),
    );
    printed.extend((plan.target.ranks > 1).then(|| (Map::add().into(), DType::F32)));
    trials.extend(
        printed
            .iter()
            .filter_map(|(op, dtype)| cases::with_formula(op, *dtype))
            .flat_map(|(dtype, case)| Trial::of_case(dtype, &case, &plain)),
    );
    // Trials that need no module beyond the plan's cost no compiling. Others run only where there is no such one.
    let reaches = |trial: &Trial, wanted: &Kernel| trial.steps.iter().any(|step| kernel(step) == *wanted);
    let is_free = |trial: &&Trial| trial.steps.iter().all(|step| sources.contains_key(&kernel(step).0));
    let mut chosen =
        Vec::from_iter(trials.iter().filter(is_free).filter(|trial| kernels.iter().any(|it| reaches(trial, it))));
    for wanted in &kernels {
        if !chosen.iter().any(|trial| reaches(trial, wanted)) {
            let missing = || Diagnostic::bug(format!("no check has the kernel `{}` of {}", wanted.1, wanted.0));
            chosen.push(trials.iter().find(|trial| reaches(trial, wanted)).ok_or_else(missing)?);
        }
    }
    let (card, remedy) =
        (&device_context.card, "run `ftc doctor`, and report its output; train on another card meanwhile");
    let (checks, bench) =
        run_all(device_context, &chosen).map_err(|error| error.within(format!("checking the kernels on {card}")))?;
    if let Some((name, fault)) = checks.iter().find_map(|check| Some((&check.name, check.fault.as_ref()?))) {
        return Err(Diagnostic::new(
            format!("a kernel on {card} disagrees with the CPU reference: {name}: {fault}"),
            remedy,
        ));
    }
    let mut of_library = chosen.iter().flat_map(|trial| &trial.steps).filter(|step| matches!(step, Step::Library(_)));
    if !bench.has_used_library()
        && let Some(step) = of_library.next()
    {
        note("cuBLASLt declines every product, so training will be far slower; install it again".to_owned());
        kernels.retain(|(_, entry)| *entry != step.name());
    }
    kernels.iter().for_each(|kernel| verdicts.put(&subject(kernel), PASSED));
    Ok(())
}
