//! Overruns from one tensor into another within an allocation, found from a launch's pointer arguments alone.

use ftc_sim_ptx::{Accesses, Memory, tagged};

use crate::world::{Failure, Footprint, Outcome};

/// An argument with less alignment is taken to point inside a tensor, as at a field of a struct.
const TENSOR_ALIGNMENT: u64 = 64;

/// The distinct device addresses among a launch's parameters, each with its first offset there. Tag `n + 1` is the `n`th.
pub struct Pointers(Vec<(u64, usize)>);

impl Pointers {
    pub fn tag(parameters: &mut [u8], memory: &Memory) -> Result<Self, Failure> {
        let mut pointers = Vec::new();
        for (index, word) in parameters.as_chunks_mut().0.iter_mut().enumerate() {
            let address = u64::from_le_bytes(*word);
            if memory.allocation(address).is_some() {
                let known = pointers.iter().position(|&(known, _)| known == address).unwrap_or_else(|| {
                    pointers.push((address, index * word.len()));
                    pointers.len() - 1
                });
                let tag = u8::try_from(known + 1).map_err(|_| "more than 255 pointers are not modelled")?;
                *word = tagged(address, tag).to_le_bytes();
            }
        }
        Ok(Self(pointers))
    }

    /// No access through one pointer may touch the byte that another points at, if the kernel uses that one too.
    ///
    /// Views that interleave, such as the columns of one matrix, pass. So does a pointer to an empty tensor.
    pub fn check(&self, accesses: Vec<Accesses>) -> Outcome {
        let by_pointer = || self.0.iter().zip(accesses.iter().skip(1));
        let used = by_pointer().filter(|(_, own)| !own.reads.is_empty() || !own.writes.is_empty());
        let tensors: Vec<_> =
            used.map(|(it, _)| it).filter(|(start, _)| start.is_multiple_of(TENSOR_ALIGNMENT)).collect();
        for (&(address, offset), own) in by_pointer() {
            for (verb, ranges) in [("reads", &own.reads), ("writes", &own.writes)] {
                let reached = |start: &u64| *start != address && ranges.iter().any(|range| range.contains(start));
                if let Some((start, other)) = tensors.iter().find(|(start, _)| reached(start)) {
                    return Err(format!(
                        "overrun between tensors: through the pointer {address:#x} (at byte {offset} of the parameters) \
                         it {verb} the tensor at {start:#x} (the pointer at byte {other})"
                    )
                    .into());
                }
            }
        }
        let (reads, writes): (Vec<_>, Vec<_>) = accesses.into_iter().map(|it| (it.reads, it.writes)).unzip();
        Ok(Footprint::new(reads.concat(), writes.concat()))
    }
}
