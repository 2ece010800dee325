//! What the compiler knows of the target: its memory, and the rates that the cost model uses.

use ftc_ir::plan::{Device, Rates, Target};
use ftc_ir::units::{bytes, plural};
use ftc_ir::{DType, Diagnostic, Result};

use crate::cards::Card;
use crate::spec::{self, Spec, Tiles, parse_size};

/// The machine that `Auto`, `Cpu` and `Gpu` stand for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Machine {
    /// `None` where it is not known, as for the next.
    pub memory: Option<usize>,
    /// The part of it that no other program holds.
    pub free_memory: Option<usize>,
    pub cores: usize,
    pub gpus: Gpus,
}

impl Machine {
    /// Gives a spec that leaves the ranks open, and runs on this machine's GPUs, a rank for each of them on each node.
    pub fn default_ranks(&self, Spec { target, .. }: &mut Spec) {
        if let (spec::Device::Auto | spec::Device::Gpu, Gpus::Found(gpus)) = (&target.device, &self.gpus) {
            target.ranks.get_or_insert(gpus.len().saturating_mul(target.nodes));
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Gpus {
    /// At least one.
    Found(Vec<Gpu>),
    /// With the reason, if any was sought. `Auto` takes the CPU.
    Absent(Option<Diagnostic>),
    /// There is one, but something that it needs is missing. `Auto` is refused, as a CPU would be far slower.
    Unusable(Diagnostic),
}

impl Default for Gpus {
    fn default() -> Self {
        Self::Absent(None)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gpu {
    /// As its driver gives it.
    pub name: String,
    pub memory: usize,
}

#[derive(Clone, Debug)]
pub(crate) struct Hardware {
    pub device: Device,
    pub ranks: usize,
    pub nodes: usize,
    pub thread_cap: usize,
    pub budget: usize,
    /// The part of it that `Auto` leaves unused if it can.
    pub margin: usize,
    /// For one node.
    pub host_budget: Option<usize>,
    pub rates: Rates,
    /// Rows of logits at a time: enough to use the head's weight well, once it has been read.
    pub head_chunk: usize,
    /// The rows of a tile at which products still run near their peak, and perhaps fewer for the smallest budgets.
    pub tile_rows: &'static [usize],
}

/// So that a plan from a laptop can use a larger machine's cores.
const LEAST_THREAD_CAP: usize = 16;
/// Beside a GPU, threads only read weights.
const READING_THREADS: usize = 8;

/// The reserves are estimates, so `Auto` leaves this fraction of a card, and at least these bytes.
const CARD_MARGIN: (usize, usize) = (50, 256 << 20);
/// Pinned memory cannot be paged out, so this fraction of the host's is left to the system.
const HOST_MARGIN: usize = 10;
/// Where the system does not say, only `target.memory` limits a plan.
const UNKNOWN_MEMORY: usize = 1 << 50;

fn size(field: &str, text: Option<&str>) -> Result<Option<usize>> {
    let fault =
        |text| Diagnostic::new(format!("`{text}` is not a size"), "write it as in `20GiB` or `512MB`").in_field(field);
    text.map(|text| parse_size(text).ok_or_else(|| fault(text))).transpose()
}

/// Fitted to `ftc run --profile` on 3.3 GHz Zen 5 cores; `benches/estimates.py` checks the fit. The rates are the same
/// for every CPU, so that a plan does not depend on the instruction set of the machine that compiles it.
pub(crate) fn cpu_rates(threads: usize, local_ranks: usize, dtype: DType) -> Rates {
    Rates {
        hardware: format!("{} with AVX-512", plural(threads, "core")),
        flops: if dtype == DType::Bf16 { 360e9 } else { 175e9 } * threads as f64,
        attention: 0.7,
        own_products: 1.0,
        recurrence: 0.5,
        sequences: 1,
        // Bandwidth grows more slowly than the threads that draw on it, and a machine's ranks share it.
        memory: 27e9 * (threads as f64 / local_ranks as f64).sqrt(),
        overlaps: false,
        link: 5e9,
        network: 1e9,
        host: 5e9,
        launch: 2e-6,
        latency: 5e-5,
    }
}

impl Hardware {
    pub fn resolve(spec: &Spec, machine: &Machine) -> Result<Self> {
        let (target, ranks) = (&spec.target, spec.ranks());
        let local_ranks = ranks / target.nodes;
        let asked = size("target.memory", target.memory.as_deref())?;
        let threads = target.threads.unwrap_or((machine.cores / local_ranks).clamp(1, Target::MAX_THREADS));
        let cpu = Self {
            device: Device::Cpu,
            ranks,
            nodes: target.nodes,
            thread_cap: target.threads.unwrap_or(threads.max(LEAST_THREAD_CAP / local_ranks)),
            budget: asked.unwrap_or(machine.memory.unwrap_or(UNKNOWN_MEMORY) / local_ranks),
            margin: 0,
            host_budget: size("target.host_memory", target.host_memory.as_deref())?,
            rates: Rates { sequences: spec.train.micro_batch, ..cpu_rates(threads, local_ranks, spec.compute_dtype()) },
            head_chunk: 256,
            tile_rows: &[512],
        };
        match (&target.device, &machine.gpus) {
            (spec::Device::Cpu, _) | (spec::Device::Auto, Gpus::Absent(_)) => Ok(cpu),
            (spec::Device::Cuda(name), _) => {
                let (card, capacity) = Card::named(name)?;
                cpu.with_card(spec, if parse_size(name).is_some() { name } else { card.name }, card, capacity, asked)
            }
            (_, Gpus::Found(gpus)) => {
                // All ranks run one plan, which must fit the smallest card.
                let smallest = gpus.iter().take(local_ranks).min_by_key(|gpu| gpu.memory);
                let Gpu { name, memory } = smallest.ok_or_else(|| Diagnostic::bug("no GPU was found"))?;
                // Several nodes would each find another figure, and must have one plan.
                let own = machine.memory.filter(|_| target.nodes == 1).map(|all| all - all / HOST_MARGIN);
                Self { host_budget: cpu.host_budget.or(own), ..cpu }.with_card(
                    spec,
                    name,
                    Card::nearest(name, *memory),
                    *memory,
                    asked,
                )
            }
            (_, Gpus::Unusable(reason) | Gpus::Absent(Some(reason))) => Err(reason.clone().in_field("target.device")),
            (_, Gpus::Absent(None)) => {
                let remedy =
                    "use `Cpu` to train here, or name a card, as in `Cuda(\"A100-80GB\")`, to see what would fit";
                Err(Diagnostic::new("this machine has no GPU", remedy).in_field("target.device"))
            }
        }
    }

    /// The rows of a tile that the spec allows for passes of `tokens`, most first. `None` is the whole pass.
    pub fn tiles(&self, spec: &Spec, tokens: usize) -> Vec<Option<usize>> {
        let within = |rows: usize| Some(rows).filter(|rows| *rows < tokens);
        match spec.train.tiles {
            Tiles::Auto => {
                [None].into_iter().chain(self.tile_rows.iter().filter_map(|rows| within(*rows)).map(Some)).collect()
            }
            Tiles::Never => vec![None],
            Tiles::Rows(rows) => vec![within(rows)],
        }
    }

    /// The rates that fusions are chosen by. They change roundings, so they must not depend on a CPU's thread count.
    pub fn rates_for_rules(&self, dtype: DType) -> Rates {
        if self.device == Device::Cpu { cpu_rates(1, 1, dtype) } else { self.rates.clone() }
    }

    fn with_card(self, spec: &Spec, name: &str, card: &Card, capacity: usize, asked: Option<usize>) -> Result<Self> {
        if let Some(asked) = asked.filter(|asked| *asked > capacity) {
            let cause =
                format!("the budget is {}, but a process gets only {} of {name}", bytes(asked), bytes(capacity));
            return Err(Diagnostic::new(cause, "lower `target.memory`, or leave it out").in_field("target.memory"));
        }
        Ok(Self {
            device: Device::Cuda { card: name.to_owned() },
            budget: asked.unwrap_or(capacity),
            margin: if asked.is_some() { 0 } else { (capacity / CARD_MARGIN.0).max(CARD_MARGIN.1).min(capacity) },
            thread_cap: spec.target.threads.unwrap_or(READING_THREADS),
            rates: Rates { sequences: spec.train.micro_batch, ..card.rates(spec.compute_dtype()) },
            head_chunk: 1024,
            tile_rows: &[8192, 1024],
            ..self
        })
    }
}
