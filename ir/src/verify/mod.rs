//! The verifier: the proof that a plan can be run, on which all of the runtime's `unsafe` code rests.
//!
//! It trusts nothing in a plan and shares no logic with the compiler. Each check may rely on those before it, and
//! sums and products of a plan's numbers saturate, so an absurd size fails a bounds check instead of wrapping.

mod body;
mod caches;
mod command;
mod contents;
mod fault;
mod job;
mod loops;
mod memory;
mod parameters;
mod ranges;
mod step;
mod streams;
mod views;
mod weights;

use crate::plan::{Command, Program};
use crate::port::Phase;
use crate::{Plan, Result, text};
use body::Interface;
use contents::Contents;
use fault::{Checked, ensure};
use step::Step;
use streams::Streams;

/// A plan that [`verify`] has accepted.
#[derive(Clone, Debug, PartialEq)]
pub struct Verified(Plan);

impl Verified {
    pub fn new(plan: Plan) -> Result<Self> {
        verify(&plan).map(|()| Self(plan))
    }

    /// With a record of the spec's file, which nothing that was verified depends on.
    #[must_use]
    pub fn read_from(self, spec_file: Option<crate::plan::SpecFile>) -> Self {
        Self(Plan { spec_file, ..self.0 })
    }

    #[must_use]
    pub fn marked_migrated(self) -> Self {
        Self(Plan { migrated: true, ..self.0 })
    }

    /// The plan, to be changed and verified again.
    pub fn into_plan(self) -> Plan {
        self.0
    }
}

impl std::ops::Deref for Verified {
    type Target = Plan;

    fn deref(&self) -> &Plan {
        &self.0
    }
}

/// Proves that the plan's tables agree, that every launch is sound, and that a step is a step of the optimizer.
///
/// The error names the first rule that the plan breaks and quotes the instruction or command at fault.
pub fn verify(plan: &Plan) -> Result<()> {
    Ok(check(plan)?)
}

fn check(plan: &Plan) -> Checked {
    job::check(plan)?;
    memory::check(plan)?;
    weights::check(plan)?;
    let owners = memory::owners(plan)?;
    let pieces = parameters::check(plan)?;
    let interfaces =
        plan.bodies.iter().map(|body| body::check(body, &plan.target.device)).collect::<Checked<Vec<_>>>()?;

    let mut contents = Contents::new(plan, &owners);
    let mut step = Step::new(plan, &owners, &pieces);
    for (phase, (name, program)) in Phase::ALL.into_iter().zip(plan.programs.named()) {
        if !plan.trains() && !matches!(phase, Phase::Prepare | Phase::Decode) {
            ensure!(program.commands.is_empty(), Job, "nothing trains, and program {name} is not empty");
            continue;
        }
        contents.begin(phase);
        step.begin(phase);
        let mut streams = Streams::default();
        for (index, command) in program.commands.iter().enumerate() {
            simulate(plan, &interfaces, program, command, (&mut streams, &mut contents, &mut step)).map_err(
                |fault| fault.at(format!("program {name}, command {index}"), text::command(plan, program, command)),
            )?;
        }
        (streams.end().and_then(|()| contents.end(phase)).and_then(|()| step.end()))
            .map_err(|fault| fault.within(format!("the end of program {name}")))?;
        caches::check(plan, phase, name, program)?;
    }
    Ok(())
}

/// A transfer takes effect as it starts: `streams` proves that nothing can tell the difference.
fn simulate(
    plan: &Plan,
    interfaces: &[Interface],
    program: &Program,
    command: &Command,
    (streams, contents, step): (&mut Streams, &mut Contents, &mut Step),
) -> Checked {
    match command {
        Command::Call(call) => {
            let touches = command::call(plan, interfaces, program.capacity, call)?;
            streams.call(plan, &touches)?;
            contents.apply(&touches)?;
            step.call(call, &interfaces[call.body.0])
        }
        Command::Start { transfer, after } => {
            let touches = contents.with_copied_columns(command::transfer(plan, program.capacity, *transfer)?);
            streams.start(plan, transfer.stream(), *after, &touches)?;
            contents.apply(&touches)?;
            step.transfer(*transfer)
        }
        Command::Wait(event) => streams.wait(*event),
    }
}
