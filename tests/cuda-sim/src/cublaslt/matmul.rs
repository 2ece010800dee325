//! Choosing an algorithm, and queueing a product with it.

use super::call;
use super::descriptors::Preference;
use super::problem::{NAMES, Problem};
use super::product::{Product, Scale};
use crate::abi::{Handle, Out};
use crate::knobs::KNOBS;
use crate::status::{Code, Result, require};
use crate::world::{Ranges, World, is_device_address, span};

const WORKSPACE_ALIGNMENT: u64 = 256;

/// `cublasLtMatmulAlgo_t`. Its first word is the handle of a [`Choice`].
type Algorithm = [Handle; 8];

/// `cublasLtMatmulHeuristicResult_t`.
#[repr(C)]
#[derive(Default)]
struct Suggestion {
    algorithm: Algorithm,
    workspace: usize,
    state: u32,
    waves: f32,
    reserved: [i32; 4],
}

/// The most demanding algorithm that the preference allows: it needs all the alignment and workspace on offer.
#[derive(Clone, Copy)]
pub struct Choice {
    problem: Problem,
    preference: Preference,
    bias_alignment: u64,
}

fn alignment_of(address: u64) -> u64 {
    1 << address.trailing_zeros().min(8)
}

fn own_device(world: &mut World, handle: Handle) -> Result<usize> {
    let (device, current) = (*world.cublaslt.handles.get(handle)?, world.current()?);
    require!(device == current, InvalidValue, "the handle is of device {device}, but {current} is current");
    Ok(device)
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatmulAlgoGetHeuristic(
    handle: Handle,
    operation: Handle,
    a: Handle,
    b: Handle,
    c: Handle,
    d: Handle,
    preference: Handle,
    requested: i32,
    first: Out<Suggestion>,
    count: Out<i32>,
) -> u32 {
    call("cublasLtMatmulAlgoGetHeuristic", |mut world| {
        own_device(&mut world, handle)?;
        require!(requested > 0, InvalidValue, "no algorithm is requested");
        let objects = &mut world.cublaslt;
        let problem = Problem::new(objects, operation, [a, b, c, d])?;
        let preference = *objects.preferences.get(preference)?;
        let alignments = preference.alignments;
        require!(alignments.iter().all(|it| it.is_power_of_two()), InvalidValue, "{alignments:?} are not alignments");
        if KNOBS.cublaslt_declines {
            count.set(0)?;
            return Err(Code::NotSupported.quietly());
        }
        let bias_alignment = alignment_of(objects.operations.get(operation)?.bias);
        let mut suggestion =
            Suggestion { workspace: preference.max_workspace as usize, waves: 1.0, ..Suggestion::default() };
        suggestion.algorithm[0] = objects.algorithms.insert(Choice { problem, preference, bias_alignment });
        first.set(suggestion)?;
        count.set(1)
    })
}

/// # Safety
///
/// A host address points to an `f32`.
unsafe fn scale(problem: &Problem, pointer: *const f32) -> Result<Scale> {
    let on_device = is_device_address(pointer as u64);
    require!(
        !pointer.is_null() && on_device == problem.scales_on_device,
        InvalidValue,
        "alpha or beta is not where the pointer mode says"
    );
    // SAFETY: the caller's promise.
    Ok(if on_device { Scale::At(pointer as u64) } else { Scale::Value(unsafe { pointer.read_unaligned() }) })
}

/// The rules on where a product's operands lie.
fn check_addresses(world: &World, device: usize, product: &Product, choice: &Choice) -> Result {
    let &Product { problem, addresses, bias, .. } = product;
    let written = product.ranges(3);
    for (index, name) in NAMES.into_iter().enumerate().filter(|&(index, _)| index != 2 || product.reads_c()) {
        let (address, matrix) = (addresses[index], problem.matrices[index]);
        let end = matrix.lines(address, problem.batches - 1).last().map_or(address, |line| line.end);
        world.require_on_device(device, name, address, (end - address) as usize)?;
        let promised = u64::from(choice.preference.alignments[index]).max(matrix.float.size() as u64);
        require!(
            address.is_multiple_of(promised),
            NotSupported,
            "{name} at {address:#x} lacks the alignment of {promised} bytes that the algorithm was chosen for"
        );
        let in_place = index >= 2 && address == addresses[3] && matrix == problem.matrices[3];
        require!(
            in_place || product.ranges(index).overlap(&written).is_none(),
            InvalidValue,
            "D overlaps {name}; only C can be D, and with the same layout"
        );
        let workspace = Ranges::from_iter([product.workspace.clone()]);
        require!(workspace.overlap(&product.ranges(index)).is_none(), InvalidValue, "the workspace overlaps {name}");
    }
    if problem.biased {
        world.require_on_device(device, "the bias", bias, product.bias_bytes())?;
        require!(
            alignment_of(bias) >= choice.bias_alignment,
            NotSupported,
            "the bias has less alignment than when the algorithm was chosen"
        );
    }
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cublasLtMatmul(
    handle: Handle,
    operation: Handle,
    alpha: *const f32,
    a: u64,
    a_layout: Handle,
    b: u64,
    b_layout: Handle,
    beta: *const f32,
    c: u64,
    c_layout: Handle,
    d: u64,
    d_layout: Handle,
    algorithm: Option<&Algorithm>,
    workspace: u64,
    workspace_bytes: usize,
    stream: Handle,
) -> u32 {
    call("cublasLtMatmul", |mut world| {
        let device = own_device(&mut world, handle)?;
        let objects = &mut world.cublaslt;
        let problem = Problem::new(objects, operation, [a_layout, b_layout, c_layout, d_layout])?;
        let bias = objects.operations.get(operation)?.bias;
        let choice = match algorithm {
            Some(algorithm) => *objects.algorithms.get(algorithm[0])?,
            None if KNOBS.cublaslt_declines => return Err(Code::NotSupported.quietly()),
            None => Choice { problem, preference: Preference::default(), bias_alignment: 1 },
        };
        require!(
            choice.problem == problem,
            NotSupported,
            "the algorithm was chosen for another problem: {:?}",
            choice.problem
        );
        let needed = choice.preference.max_workspace as usize;
        require!(
            workspace_bytes >= needed,
            InvalidValue,
            "the algorithm needs a workspace of {needed} bytes, not {workspace_bytes}"
        );
        require!(
            workspace.is_multiple_of(WORKSPACE_ALIGNMENT),
            InvalidValue,
            "the workspace is not aligned to {WORKSPACE_ALIGNMENT} bytes"
        );
        world.require_on_device(device, "the workspace", workspace, workspace_bytes)?;
        // SAFETY: the scale type is f32, so that is what the caller passes.
        let (alpha, beta) = unsafe { (scale(&problem, alpha)?, scale(&problem, beta)?) };
        let product =
            Product { problem, addresses: [a, b, c, d], alpha, beta, bias, workspace: span(workspace, needed) };
        check_addresses(&world, device, &product, &choice)?;
        world.submit(stream, product)
    })
}
