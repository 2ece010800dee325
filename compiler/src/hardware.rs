//! What the compiler knows of the target: its memory, and the rates that the cost model uses.

use ftc_ir::plan::{Device, Rates, Target};
use ftc_ir::units::{bytes, plural};
use ftc_ir::{DType, Diagnostic, Result};

use crate::spec::{self, Spec, parse_size};

/// The machine that `Auto`, `Cpu` and `Gpu` stand for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Machine {
    pub memory: usize,
    /// The part of it that no other program holds.
    pub free_memory: usize,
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
    /// For the host arenas of one node.
    pub host_budget: Option<usize>,
    pub rates: Rates,
    /// Rows of logits at a time: enough to use the head's weight well, once it has been read.
    pub head_chunk: usize,
}

struct Card {
    name: &'static str,
    /// What a process can allocate, rounded down.
    gib: f64,
    /// Dense peaks from the data sheets, in TFLOP/s, with f32 accumulation.
    bf16: f64,
    f32: f64,
    /// In GB/s, one way.
    memory: f64,
    link: f64,
    pcie: f64,
}

#[rustfmt::skip]
const CARDS: [Card; 9] = [
    Card { name: "A100-80GB", gib:  79.0, bf16:  312.0, f32:  19.5, memory: 2039.0, link: 300.0, pcie: 32.0 },
    Card { name: "A100-40GB", gib:  39.3, bf16:  312.0, f32:  19.5, memory: 1555.0, link: 300.0, pcie: 32.0 },
    Card { name: "H100",      gib:  79.0, bf16:  989.0, f32:  67.0, memory: 3350.0, link: 450.0, pcie: 64.0 },
    Card { name: "H200",      gib: 139.0, bf16:  989.0, f32:  67.0, memory: 4800.0, link: 450.0, pcie: 64.0 },
    Card { name: "B200",      gib: 178.0, bf16: 2250.0, f32:  75.0, memory: 7700.0, link: 900.0, pcie: 64.0 },
    Card { name: "L40S",      gib:  44.3, bf16:  362.0, f32:  91.6, memory:  864.0, link:  32.0, pcie: 32.0 },
    Card { name: "RTX 3090",  gib:  23.5, bf16:   71.0, f32:  35.6, memory:  936.0, link:  16.0, pcie: 32.0 },
    Card { name: "RTX 4090",  gib:  23.5, bf16:  165.0, f32:  82.6, memory: 1008.0, link:  16.0, pcie: 32.0 },
    Card { name: "RTX 5090",  gib:  31.3, bf16:  209.5, f32: 104.8, memory: 1792.0, link:  32.0, pcie: 64.0 },
];
/// The share of a data sheet's peak that the cost model expects.
const SUSTAINED: f64 = 0.65;
/// So that a plan from a laptop can use a larger machine's cores.
const LEAST_THREAD_CAP: usize = 16;
/// Beside a GPU, threads only read weights.
const READING_THREADS: usize = 8;

fn size(field: &str, text: Option<&str>) -> Result<Option<usize>> {
    let fault =
        |text| Diagnostic::new(format!("`{text}` is not a size"), "write it as in `20GiB` or `512MB`").in_field(field);
    text.map(|text| parse_size(text).ok_or_else(|| fault(text))).transpose()
}

impl Card {
    fn capacity(&self) -> usize {
        (self.gib * f64::from(1 << 30)) as usize
    }

    fn flops(&self, dtype: DType) -> f64 {
        1e12 * if dtype == DType::F32 { self.f32 } else { self.bf16 }
    }
}

/// Fitted to `ftc run --profile` on 3.3 GHz Zen 5 cores; `benches/estimates.py` checks the fit. The rates are the same
/// for every CPU, so that a plan does not depend on the instruction set of the machine that compiles it.
pub(crate) fn cpu_rates(threads: usize, local_ranks: usize, dtype: DType) -> Rates {
    Rates {
        hardware: format!("{} with AVX-512", plural(threads, "core")),
        flops: if dtype == DType::Bf16 { 360e9 } else { 175e9 } * threads as f64,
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

fn card_rates(card: &Card, dtype: DType) -> Rates {
    let giga = |peak: f64| peak * 1e9 * SUSTAINED;
    Rates {
        hardware: format!("the {}", card.name),
        flops: card.flops(dtype) * SUSTAINED,
        memory: giga(card.memory),
        overlaps: true,
        link: giga(card.link),
        network: giga(25.0),
        host: giga(card.pcie),
        launch: 4e-6,
        latency: 2e-5,
    }
}

fn plain(name: &str) -> String {
    name.to_lowercase().replace("nvidia", "").replace([' ', '-', '_'], "")
}

/// The listed card most like a real one: of the same model if there is one, and then the closest in memory.
fn nearest(name: &str, memory: usize) -> &'static Card {
    let distance = |card: &&Card| {
        let model = card.name.split('-').next().unwrap_or(card.name);
        (name != card.name, !plain(name).contains(&plain(model)), card.capacity().abs_diff(memory))
    };
    CARDS.iter().min_by_key(distance).unwrap_or(&CARDS[0])
}

/// The listed card whose rates stand for a plan's, with its peak FLOPs and bytes of memory a second.
pub fn peaks(name: &str, memory: usize, dtype: DType) -> (&'static str, f64, f64) {
    let card = card(name).map_or_else(|_| nearest(name, memory), |(card, _)| card);
    (card.name, card.flops(dtype), card.memory * 1e9)
}

/// The card and its memory. A bare size stands for a card of that size with the first card's rates.
fn card(name: &str) -> Result<(&'static Card, usize)> {
    let spelt = |card: &&Card| {
        let (known, given) = (plain(card.name), plain(name));
        [known.replace("80gb", ""), known.replace("rtx", ""), known].contains(&given)
            || (card.name, &*given) == ("H100", "h10080gb")
    };
    let named = CARDS.iter().find(spelt).map(|card| (card, card.capacity()));
    named.or_else(|| Some((&CARDS[0], parse_size(name)?))).ok_or_else(|| {
        let remedy =
            format!("give a size, as in `Cuda(\"48GiB\")`, or one of: {}", CARDS.map(|card| card.name).join(", "));
        Diagnostic::new(format!("ftc does not know the card `{name}`"), remedy).in_field("target.device")
    })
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
            budget: asked.unwrap_or(machine.memory / local_ranks),
            host_budget: size("target.host_memory", target.host_memory.as_deref())?,
            rates: cpu_rates(threads, local_ranks, spec.compute_dtype()),
            head_chunk: 256,
        };
        match (&target.device, &machine.gpus) {
            (spec::Device::Cpu, _) | (spec::Device::Auto, Gpus::Absent(_)) => Ok(cpu),
            (spec::Device::Cuda(name), _) => {
                let (card, capacity) = card(name)?;
                cpu.with_card(spec, if parse_size(name).is_some() { name } else { card.name }, card, capacity, asked)
            }
            (_, Gpus::Found(gpus)) => {
                // All ranks run one plan, which must fit the smallest card.
                let smallest = gpus.iter().take(local_ranks).min_by_key(|gpu| gpu.memory);
                let Gpu { name, memory } = smallest.ok_or_else(|| Diagnostic::bug("no GPU was found"))?;
                cpu.with_card(spec, name, nearest(name, *memory), *memory, asked)
            }
            (_, Gpus::Unusable(reason) | Gpus::Absent(Some(reason))) => Err(reason.clone().in_field("target.device")),
            (_, Gpus::Absent(None)) => {
                let remedy =
                    "use `Cpu` to train here, or name a card, as in `Cuda(\"A100-80GB\")`, to see what would fit";
                Err(Diagnostic::new("this machine has no GPU", remedy).in_field("target.device"))
            }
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
            thread_cap: spec.target.threads.unwrap_or(READING_THREADS),
            rates: card_rates(card, spec.compute_dtype()),
            head_chunk: 1024,
            ..self
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_real_card_takes_the_rates_of_its_model_or_of_its_size() {
        for (name, gib, listed) in [
            ("NVIDIA H100 80GB HBM3", 79, "H100"),
            ("NVIDIA A100-SXM4-40GB", 39, "A100-40GB"),
            ("NVIDIA A100 80GB PCIe", 79, "A100-80GB"),
            ("NVIDIA GeForce RTX 4090", 23, "RTX 4090"),
            ("NVIDIA RTX A6000", 47, "L40S"),
        ] {
            assert_eq!(nearest(name, gib << 30).name, listed);
        }
    }
}
