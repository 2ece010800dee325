//! Puts each arena between two stretches of address space that cannot be touched.
//!
//! The runtime gets its arenas from `mmap`. These functions take the place of the C library's within this program, so
//! the runtime under test is the one that ships. The C library's own calls do not come here.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use libc::{MAP_ANONYMOUS, MAP_FAILED, MAP_PRIVATE, MAP_STACK, PROT_NONE, PROT_READ, PROT_WRITE, c_long, syscall};

const GUARD_BYTES: usize = 1 << 32;

pub static ARENAS: AtomicUsize = AtomicUsize::new(0);
static MAPPINGS: Mutex<Vec<Range<usize>>> = Mutex::new(Vec::new());

#[unsafe(no_mangle)]
unsafe extern "C" fn mmap64(
    at: *mut c_void,
    len: usize,
    access: c_int,
    flags: c_int,
    file: c_int,
    offset: i64,
) -> *mut c_void {
    let map = |len: usize, access: c_int| {
        let [access, flags, file] = [access, flags, file].map(c_long::from);
        // SAFETY: it is the caller's own request, or a larger one for new memory.
        unsafe { syscall(libc::SYS_mmap, at, len, access, flags, file, offset) as *mut c_void }
    };
    let is_new_memory =
        at.is_null() && flags & (MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK) == MAP_PRIVATE | MAP_ANONYMOUS;
    if !is_new_memory || access != PROT_READ | PROT_WRITE {
        return map(len, access);
    }
    // SAFETY: it only reads a constant.
    let pages = len.next_multiple_of(unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize);
    let whole = map(pages + 2 * GUARD_BYTES, PROT_NONE);
    let inner = whole.wrapping_byte_add(GUARD_BYTES);
    // SAFETY: the pages lie within the mapping that was just made.
    if whole == MAP_FAILED || unsafe { libc::mprotect(inner, pages, access) } != 0 {
        return MAP_FAILED;
    }
    ARENAS.fetch_add(1, Relaxed);
    MAPPINGS.lock().unwrap().push(whole.addr()..inner.addr() + pages + GUARD_BYTES);
    inner
}

#[unsafe(no_mangle)]
unsafe extern "C" fn munmap(at: *mut c_void, len: usize) -> c_int {
    let guarded = MAPPINGS.lock().unwrap().extract_if(.., |mapping| mapping.contains(&at.addr())).next();
    let range = guarded.unwrap_or(at.addr()..at.addr() + len);
    // SAFETY: the caller gives up this memory, and nobody uses its guards.
    unsafe { syscall(libc::SYS_munmap, range.start, range.len()) as c_int }
}
