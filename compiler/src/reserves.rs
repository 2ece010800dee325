//! What a rank needs beside its arenas.

use ftc_ir::plan::{Device, host};

use crate::Job;
use crate::hardware::Hardware;
use crate::passes::lower::{Lowered, Treatment};
use crate::spec::Strategy;

/// The context, code, graphs and 64 MiB of scratch memory.
const CUDA_RESERVE: usize = 1 << 30;
/// For each communicator. NCCL takes it at the first collective, too late for a check of the free memory.
const NCCL_RESERVE: usize = 1536 << 20;
/// Estimates, on a GPU's host: the resident parts of CUDA's libraries and its compiler, and each rank's context and staging.
const CUDA_HOST_RESERVE: usize = 1 << 30;
const CUDA_HOST_RESERVE_PER_RANK: usize = 256 << 20;
/// What the host holds of a pass, for each token.
const BATCH_BYTES: usize = 52;
const MPI_RESERVE: usize = 40 << 20;
/// Measured, with a margin: an entry in the plan with its share of the programs, or one in the tables of a file.
const BYTES_PER_ENTRY: usize = 2 << 10;
/// What `host::PROCESS` has room for. Only very deep models and those with many experts have more.
const ENTRIES_IN_PROCESS: usize = 8192;

/// Bytes, each with what they are for.
pub(crate) struct Reserves {
    pub device: Vec<(String, usize)>,
    /// None on a CPU, whose host is its device.
    pub host: Vec<(String, usize)>,
}

pub(crate) fn reserves(job: &Job, hardware: &Hardware, lowered: &Lowered, tokens: usize) -> Reserves {
    let blocks = |treatment| if let Treatment::Quantized(weight) = treatment { weight.blocks() } else { 0 };
    let most_blocks = lowered.inventory.tensors.iter().map(|tensor| blocks(tensor.treatment)).max().unwrap_or(0);
    // Samples keep a tokenizer, and an export with added tokens loads one.
    let adds_tokens = !job.spec.model.add_tokens.is_empty() || !job.spec.model.special_tokens.is_empty();
    let tokenizers = usize::from(!job.spec.output.samples.is_empty()) + usize::from(adds_tokens);
    let beside_data = tokenizers * job.tokenizer_bytes;
    let entries: usize = lowered.inventory.tensors.iter().map(|tensor| 1 + tensor.in_files()).sum();
    // A weight's norms are taken of its codes and scales, whole, on a few threads.
    let norms = match job.spec.lora() {
        Some(lora) if lora.dora => {
            host::NORMS + most_blocks * (job.spec.scheme().map_or(0, |(it, _)| it.block / 2) + 9)
        }
        _ => 0,
    };
    let tables = ("tables of tensors", entries.saturating_sub(ENTRIES_IN_PROCESS) * BYTES_PER_ENTRY);
    let loading =
        [("loading and saving", host::STAGING + most_blocks * (size_of::<f32>() + 1)), ("DoRA's norms", norms)];
    let data = ("data and tokenizer", job.data.map_or(job.tokenizer_bytes, |facts| facts.reader_bytes) + beside_data);
    let mpi = ("MPI", if hardware.nodes > 1 { MPI_RESERVE } else { 0 });
    let named = |reserves: &[(&str, usize)]| {
        reserves.iter().filter(|(_, bytes)| *bytes > 0).map(|(name, bytes)| ((*name).to_owned(), *bytes)).collect()
    };
    if hardware.device == Device::Cpu {
        let scratch = ("kernels' scratch", host::SHARED_SCRATCH + hardware.thread_cap * host::SCRATCH_PER_THREAD);
        let device = named(&[("the process", host::PROCESS), tables, loading[0], loading[1], scratch, data, mpi]);
        return Reserves { device, host: Vec::new() };
    }
    // Shard groups and replicas have a communicator each, beside the world's. `Auto` tries them across nodes.
    let strategy = &job.spec.sharding.strategy;
    let hybrid = matches!(strategy, Strategy::Hybrid { .. }) || (*strategy == Strategy::Auto && hardware.nodes > 1);
    let communicators = if hybrid { 3 } else { usize::from(hardware.ranks > 1) };
    let share = |(name, bytes): (_, usize)| (name, bytes.div_ceil(hardware.ranks / hardware.nodes));
    let [process, tables, data, mpi] =
        [("the process", host::PROCESS + CUDA_HOST_RESERVE), tables, data, mpi].map(share);
    let own = ("the driver and batches", CUDA_HOST_RESERVE_PER_RANK + tokens * BATCH_BYTES);
    Reserves {
        device: named(&[("driver and libraries", CUDA_RESERVE), ("NCCL", communicators * NCCL_RESERVE)]),
        host: named(&[process, own, tables, loading[0], loading[1], data, mpi]),
    }
}
