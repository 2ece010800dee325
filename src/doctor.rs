//! What this machine offers, what it lacks, and whether its GPUs compute what they should.

use std::fmt::Write;
use std::sync::Arc;

use ftc_cuda::{Compiler, Cuda, Found, Unavailable, check_kernels};
use ftc_ir::Result;
use ftc_ir::units::{bytes, plural};

use crate::Error;

struct Report<'a> {
    show: &'a mut dyn FnMut(&str),
    problems: Vec<Error>,
}

impl Report<'_> {
    fn line(&mut self, subject: &str, text: &str) {
        (self.show)(&format!("{subject:<10}{}\n", text.replace('\n', &format!("\n{:10}", ""))));
    }

    fn lack(&mut self, subject: &str, reason: &Error) {
        self.line(subject, &format!("{}\nhelp: {}", reason.cause, reason.remedy));
    }

    fn problem(&mut self, subject: &str, reason: Error) {
        self.lack(subject, &reason);
        self.problems.push(reason);
    }

    fn library(&mut self, name: &str, Found { version, path }: &Found) {
        self.line(name, &format!("{version}, {}", path.display()));
    }

    fn cards(&mut self, cuda: &Cuda) -> Result<()> {
        let compiler = Arc::new(Compiler::new(cuda.version.0, &ftc_formats::data::default_cache_dir())?);
        let mut checked = Vec::new();
        for card in &cuda.cards {
            let subject = format!("GPU {}", card.index);
            let opened = cuda
                .device_context(card, Arc::clone(&compiler))
                .and_then(|device_context| Ok((device_context.free_memory()?, device_context)));
            let Ok((free, device_context)) = opened.map_err(|reason| self.problem(&subject, reason)) else { continue };
            let (name, architecture) = (&card.name, card.architecture);
            self.line(&subject, &format!("{name}, sm_{architecture}, {} free of {}", bytes(free), bytes(card.memory)));
            // Cards of one model run the same code.
            if checked.contains(&name) {
                continue;
            }
            checked.push(name);
            let checks = check_kernels(&device_context).map_err(|error| error.within(card))?;
            let mut faults = String::new();
            for (name, fault) in checks.iter().filter_map(|check| Some((&check.name, check.fault.as_ref()?))) {
                _ = write!(faults, "\n  {name}: {fault}");
            }
            if faults.is_empty() {
                self.line(
                    "",
                    &format!("all {} of its kernels agree with the CPU reference", plural(checks.len(), "check")),
                );
            } else {
                let cause = format!("kernels on {card} disagree with the CPU reference:{faults}");
                self.problem("", Error::new(cause, "do not train on this card; report this with the output above"));
            }
        }
        Ok(())
    }

    fn cuda(&mut self, cuda: &Cuda) {
        self.library("driver", &cuda.driver());
        for (name, found) in cuda.libraries() {
            match found {
                Ok(found) => self.library(name, &found),
                Err(reason) if name == "NCCL" && cuda.cards.len() == 1 => {
                    self.lack(name, &reason.within("needed only for several GPUs"));
                }
                Err(reason) => self.problem(name, reason),
            }
        }
        if cuda.libraries().iter().any(|(name, found)| *name != "NCCL" && found.is_err()) {
            cuda.cards.iter().for_each(|card| self.line(&format!("GPU {}", card.index), &card.name));
        } else if let Err(reason) = self.cards(cuda) {
            self.problem("", reason);
        }
    }
}

/// Examines this machine, and gives `show` each line of the report as it is known. On a machine with a GPU, every
/// kernel is compiled and compared with the CPU's reference.
///
/// The error is the first thing that keeps a GPU from being used. Having no GPU at all is not one.
pub fn doctor(mut show: impl FnMut(&str)) -> Result<()> {
    let mut report = Report { show: &mut show, problems: Vec::new() };
    let cores = plural(std::thread::available_parallelism().map_or(1, usize::from), "core");
    let memory = ftc_runtime::machine_memory().map(|memory| format!(", {}", bytes(memory))).unwrap_or_default();
    report.line("CPU", &format!("{} kernels, {cores}{memory}", ftc_runtime::Isa::best()));
    match Cuda::find() {
        Ok(cuda) => report.cuda(&cuda),
        Err(Unavailable::Absent(reason)) => report.lack("GPU", &reason.within("none")),
        Err(Unavailable::Broken(reason)) => report.problem("GPU", reason),
    }
    report.problems.into_iter().next().map_or(Ok(()), Err)
}
