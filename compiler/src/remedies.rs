//! The error for a job that does not fit: the smallest peak, and changes that were each checked by compiling them.

use ftc_ir::Diagnostic;
use ftc_ir::plan::{Device, Target};
use ftc_ir::units::bytes;

use crate::fit::Trial;
use crate::hardware::Hardware;
use crate::passes::compiled_blocks::CompiledBlocks;
use crate::spec::{
    Adapter, FourBit, Lora, Offload, Optimizer, Precision, Quantize, Recompute, Spec, Strategy, Tiles, Wrap,
};

/// Ever stronger versions of one change, each with its wording.
type Change = Vec<(String, Spec)>;

fn halvings(from: usize, least: usize) -> impl Iterator<Item = usize> {
    std::iter::successors(Some(from / 2), |size| Some(size / 2)).take_while(move |size| *size >= least)
}

fn changes(spec: &Spec, longest: usize, device: &Device) -> Vec<Change> {
    let edit = |wording: String, edit: &dyn Fn(&mut Spec)| {
        let mut changed = spec.clone();
        edit(&mut changed);
        (wording, changed)
    };
    let once = |wording: &str, change: &dyn Fn(&mut Spec)| vec![edit(wording.to_owned(), change)];
    let lora = |spec: &mut Spec| {
        spec.adapter = Adapter::Lora(spec.lora().cloned().unwrap_or_else(Lora::default));
        spec.train.only.clear();
    };
    let four_bits = |spec: &mut Spec| {
        lora(spec);
        if spec.scheme().is_none() {
            spec.quantize = Quantize::Nf4(FourBit::default());
        }
    };

    let (micro_batch, per_rank) = (spec.train.micro_batch, spec.train.micro_batch * spec.train.accumulate);
    let smaller_passes =
        halvings(micro_batch, 2).chain([1]).filter(|size| per_rank.is_multiple_of(*size)).map(|size| {
            let wording = format!(
                "`train.micro_batch: {size}` with `accumulate: {}`, which gives the same result",
                per_rank / size
            );
            edit(wording, &|spec| (spec.train.micro_batch, spec.train.accumulate) = (size, per_rank / size))
        });
    // More ranks on the same CPU would share the same memory.
    let doublings = (1..=if *device == Device::Cpu { 0 } else { 4 }).map(|power| spec.ranks() << power);
    let more_ranks = doublings.filter(|ranks| *ranks <= Target::MAX_RANKS);
    let shorter = halvings(longest, 128).take(3);
    vec![
        once("`train.recompute: Auto`", &|spec| spec.train.recompute = Recompute::Auto),
        once("`train.tiles: Auto`", &|spec| spec.train.tiles = Tiles::Auto),
        once("`sharding.strategy: Auto`", &|spec| spec.sharding.strategy = Strategy::Auto),
        once("`sharding.wrap: Auto`", &|spec| spec.sharding.wrap = Wrap::Auto),
        once("`sharding.offload: Auto`", &|spec| spec.sharding.offload = Offload::Auto),
        smaller_passes.collect(),
        more_ranks
            .map(|ranks| edit(format!("`target.ranks: {ranks}`"), &|spec| spec.target.ranks = Some(ranks)))
            .collect(),
        once("`train.optimizer.bits: 8`", &|spec| {
            if let Optimizer::AdamW(adamw) = &mut spec.train.optimizer {
                adamw.bits = 8;
            }
        }),
        once("`precision: Bf16`", &|spec| spec.precision = Precision::Bf16),
        match spec.adapter {
            Adapter::Full => vec![
                edit("`adapter: Lora()`".to_owned(), &lora),
                edit("`adapter: Lora()` with `quantize: Nf4()`".to_owned(), &four_bits),
            ],
            Adapter::Lora(_) => once("`quantize: Nf4()`", &four_bits),
        },
        shorter.map(|len| edit(format!("`data.max_len: {len}`"), &|spec| spec.data.max_len = Some(len))).collect(),
    ]
}

/// `peak_with` gives the peak of a changed spec, if that fits.
pub(crate) fn too_big(
    spec: &Spec,
    (compiled, hardware): (&CompiledBlocks, &Hardware),
    nearest: &Trial,
    peak_with: impl Fn(&Spec) -> Option<usize>,
) -> Diagnostic {
    let mildest = |change: Change| {
        let mut versions = change.into_iter().filter(|(_, changed)| changed != spec);
        versions.find_map(|(wording, changed)| Some(format!("\n- {wording}: peak {}", bytes(peak_with(&changed)?))))
    };
    let longest = (compiled.settings.pass.tokens / spec.train.micro_batch).min(compiled.settings.max_len);
    let fitting: String = changes(spec, longest, &hardware.device).into_iter().filter_map(mildest).collect();

    let (field, what, needed, budget) = match hardware.host_budget.filter(|budget| nearest.host > *budget) {
        Some(budget) => ("target.host_memory", "of host memory for each node", nearest.host, budget),
        None => ("target.memory", "of memory for each rank", nearest.peak, hardware.budget),
    };
    let cause = format!(
        "the job does not fit: it needs at least {} {what}, and the budget is {}",
        bytes(needed),
        bytes(budget)
    );
    let mut remedy = format!("raise `{field}` to \"{}MiB\" on a machine that has it", needed.div_ceil(1 << 20));
    if !fitting.is_empty() {
        remedy += &format!(", or make one of these changes, each of which fits:{fitting}");
    }
    Diagnostic::new(cause, remedy).in_field(field)
}
