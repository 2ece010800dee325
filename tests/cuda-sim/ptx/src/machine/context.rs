//! All that an instruction can reach, and its accesses to each state space.

use super::{Launch, Party, Products, Registers, Shared, WARP};
use crate::memory::Accessor;
use crate::syntax::Space;
use crate::{Fault, FaultKind, Memory};

/// A warp's `cp.async` operations that have not been waited for.
#[derive(Default)]
pub struct Copies {
    pub in_flight: Vec<AsyncCopy>,
    /// How many groups each lane has committed.
    pub committed: [u32; WARP],
}

pub struct AsyncCopy {
    pub start: usize,
    pub len: usize,
    pub lane: usize,
    pub group: u32,
}

pub struct Context<'a> {
    pub registers: Registers<'a>,
    pub launch: &'a Launch<'a>,
    pub memory: &'a mut Memory,
    pub accessor: &'a mut Accessor,
    pub shared: &'a mut Shared,
    /// The local memory of each lane in turn.
    pub local: &'a mut [u8],
    pub copies: &'a mut Copies,
    pub products: &'a mut Products,
    /// The index in the block of the thread in lane 0.
    pub first_thread: usize,
    /// The lane that is making an access, and that a fault is blamed on.
    pub lane: usize,
}

impl Context<'_> {
    #[inline(always)]
    pub fn thread(&self) -> usize {
        self.first_thread + self.lane
    }

    #[inline(always)]
    pub fn load<const N: usize>(&mut self, space: Space, address: u64) -> Result<&[u8; N], Fault> {
        let (space, address) = resolve(space, address, N)?;
        let bytes = match space {
            Space::Shared => return self.shared.load(address, self.thread(), Party::Thread),
            Space::Global | Space::Generic => self.memory.load(address, N, *self.accessor)?,
            Space::Local => self.local(address, N)?,
            Space::Const => part(&self.launch.program.constants, address, N, "constant memory")?,
            Space::Param => part(self.launch.params, address, N, "the parameters")?,
        };
        Ok(bytes.first_chunk().expect("N bytes were asked for"))
    }

    #[inline(always)]
    pub fn store<const N: usize>(&mut self, space: Space, address: u64, bytes: [u8; N]) -> Result<(), Fault> {
        match resolve(space, address, N)? {
            (Space::Shared, address) => self.shared.store(address, bytes, self.thread()),
            (Space::Global, address) => self.memory.store(address, &bytes, *self.accessor),
            (Space::Local, address) => self.local(address, N).map(|local| local.copy_from_slice(&bytes)),
            _ => Err(Fault::unsupported("a write to a parameter or to a module's variable").at_address(address)),
        }
    }

    /// The bytes for an atomic update.
    pub fn update(&mut self, space: Space, address: u64, len: usize) -> Result<&mut [u8], Fault> {
        match resolve(space, address, len)? {
            (Space::Shared, address) => self.shared.update(address, len, self.first_thread + self.lane),
            (Space::Global, address) => self.memory.update(address, len, *self.accessor),
            _ => Err(Fault::unsupported("an atomic outside global and shared memory").at_address(address)),
        }
    }

    #[inline(always)]
    fn local(&mut self, address: u64, len: usize) -> Result<&mut [u8], Fault> {
        let size = self.launch.program.local_bytes;
        let own = &mut self.local[self.lane * size..][..size];
        part(own, address, len, "local memory")?;
        Ok(&mut own[address as usize..][..len])
    }
}

/// Checks the alignment, and finds the space that a generic address is in.
#[inline(always)]
pub fn resolve(space: Space, address: u64, align: usize) -> Result<(Space, u64), Fault> {
    if !address.is_multiple_of(align as u64) {
        return Err(misaligned(address, align));
    }
    Ok(match space {
        Space::Generic => Space::of_generic(address),
        // A module's global variables lie among its constants.
        Space::Global if address >> 56 == Space::Const as u64 => Space::of_generic(address),
        _ => (space, address),
    })
}

#[cold]
fn misaligned(address: u64, align: usize) -> Fault {
    Fault::new(FaultKind::Misaligned, format!("an access of {align} bytes is misaligned")).at_address(address)
}

#[inline(always)]
fn part<'a>(bytes: &'a [u8], address: u64, len: usize, what: &str) -> Result<&'a [u8], Fault> {
    bytes.get(address as usize..).and_then(|rest| rest.get(..len)).ok_or_else(|| {
        Fault::new(FaultKind::OutOfBounds, format!("an access is outside the {} bytes of {what}", bytes.len()))
            .at_address(address)
    })
}
