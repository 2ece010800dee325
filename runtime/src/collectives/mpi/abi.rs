//! The few MPI functions that ftc calls, over the three ABIs.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{self, null_mut};

use libloading::os::unix::Library;

/// Room for a request of any ABI: an `int` or a pointer.
#[derive(Clone, Copy, Default)]
pub struct Request(usize);

/// Errors are MPI's own words.
pub type Outcome<T> = Result<T, String>;

/// A started MPI. It is not `Send`, since only the thread that started it may call it.
pub trait Mpi {
    /// This process's rank, and how many there are.
    fn place(&self) -> Outcome<(usize, usize)>;

    /// # Safety
    /// `bytes` stay allocated and unchanged until [`Self::test`] finds the request complete.
    unsafe fn send(&self, bytes: *const [u8], to: usize) -> Outcome<Request>;

    /// # Safety
    /// `bytes` stay allocated and unused until [`Self::test`] finds the request complete.
    unsafe fn receive(&self, bytes: *mut [u8], from: usize) -> Outcome<Request>;

    /// Whether the request is complete.
    ///
    /// # Safety
    /// It came from this MPI, and was not found complete before.
    unsafe fn test(&self, request: &mut Request) -> Outcome<bool>;

    /// Blocks until all processes have called it.
    fn finalize(self: Box<Self>);
}

/// What differs between ABIs, beside the type `H` of handles.
struct Constants<H> {
    world: H,
    byte: H,
    errors_return: H,
    thread_funneled: c_int,
    status_ignore: *mut c_void,
}

type Transfer<H> = unsafe extern "C" fn(*mut u8, c_int, H, c_int, c_int, H, *mut H) -> c_int;
type Query<H> = unsafe extern "C" fn(H, *mut c_int) -> c_int;

struct Binding<H> {
    constants: Constants<H>,
    comm_rank: Query<H>,
    comm_size: Query<H>,
    isend: Transfer<H>,
    irecv: Transfer<H>,
    test: unsafe extern "C" fn(*mut H, *mut c_int, *mut c_void) -> c_int,
    error_string: unsafe extern "C" fn(c_int, *mut c_char, *mut c_int) -> c_int,
    finalize: unsafe extern "C" fn() -> c_int,
}

/// # Safety
/// `T` is the type of a pointer to the symbol.
unsafe fn symbol<T: Copy>(library: &Library, name: &str) -> Outcome<T> {
    // SAFETY: the caller's promise. The copy may outlive the lookup because the library is never unloaded.
    unsafe { library.get::<T>(name.as_bytes()) }.map(|symbol| *symbol).map_err(|_| format!("it has no {name}"))
}

/// Starts MPI through `library`, whose symbols tell its ABI.
pub fn start(library: Library) -> Outcome<Box<dyn Mpi>> {
    // MPI leaves threads and exit handlers behind, so its code must stay mapped.
    let library = &*std::mem::ManuallyDrop::new(library);
    let handle = ptr::without_provenance_mut::<c_void>;
    // SAFETY: the symbols have the types that the ABIs' headers give them, and so have the handles and constants.
    unsafe {
        let (mut major, mut minor) = (-1, -1);
        type Version = unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int;
        if let Ok(abi_version) = symbol::<Version>(library, "MPI_Abi_get_version") {
            abi_version(&raw mut major, &raw mut minor);
        }
        if major >= 1 {
            let (world, byte, errors_return) = (handle(0x101), handle(0x247), handle(0x143));
            bind(library, Constants { world, byte, errors_return, thread_funneled: 1024, status_ignore: null_mut() })
        } else if let Ok(world) = symbol::<*mut c_void>(library, "ompi_mpi_comm_world") {
            let (byte, errors_return) = (symbol(library, "ompi_mpi_byte")?, symbol(library, "ompi_mpi_errors_return")?);
            bind(library, Constants { world, byte, errors_return, thread_funneled: 1, status_ignore: null_mut() })
        } else {
            let [world, byte, errors_return]: [c_int; 3] = [0x4400_0000, 0x4c00_010d, 0x5400_0001];
            bind(library, Constants { world, byte, errors_return, thread_funneled: 1, status_ignore: handle(1) })
        }
    }
}

/// # Safety
/// `H` and `constants` are those of the library's ABI.
unsafe fn bind<H: Copy + 'static>(library: &Library, constants: Constants<H>) -> Outcome<Box<dyn Mpi>> {
    type Initialized = unsafe extern "C" fn(*mut c_int) -> c_int;
    type Init = unsafe extern "C" fn(*mut c_int, *mut c_void, c_int, *mut c_int) -> c_int;
    // SAFETY: these are the signatures in the MPI standard, which also lets `MPI_Init_thread` go without arguments.
    unsafe {
        let mpi = Binding {
            constants,
            comm_rank: symbol(library, "MPI_Comm_rank")?,
            comm_size: symbol(library, "MPI_Comm_size")?,
            isend: symbol(library, "MPI_Isend")?,
            irecv: symbol(library, "MPI_Irecv")?,
            test: symbol(library, "MPI_Test")?,
            error_string: symbol(library, "MPI_Error_string")?,
            finalize: symbol(library, "MPI_Finalize")?,
        };
        let Constants { world, errors_return, thread_funneled, .. } = mpi.constants;
        let (mut started, mut provided) = (0, 0);
        mpi.check(symbol::<Initialized>(library, "MPI_Initialized")?(&raw mut started))?;
        if started != 0 {
            return Err("this process has started MPI before, and can do so only once".to_owned());
        }
        let init = symbol::<Init>(library, "MPI_Init_thread")?;
        mpi.check(init(null_mut(), null_mut(), thread_funneled, &raw mut provided))?;
        if provided < thread_funneled {
            return Err("it does not allow a process to have threads".to_owned());
        }
        let set_handler = symbol::<unsafe extern "C" fn(H, H) -> c_int>(library, "MPI_Comm_set_errhandler")?;
        mpi.check(set_handler(world, errors_return))?;
        Ok(Box::new(mpi))
    }
}

impl<H: Copy> Binding<H> {
    fn check(&self, code: c_int) -> Outcome<()> {
        if code == 0 {
            return Ok(());
        }
        let (mut text, mut len) = ([0u8; 1024], 0);
        // SAFETY: no ABI's `MPI_MAX_ERROR_STRING` is above 512.
        unsafe { (self.error_string)(code, text.as_mut_ptr().cast(), &raw mut len) };
        let text = CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy();
        Err(format!("MPI error {code}: {}", text.lines().next().unwrap_or_default()))
    }

    /// # Safety
    /// As for [`Mpi::send`] or [`Mpi::receive`], whichever `call` is.
    unsafe fn begin(&self, call: Transfer<H>, bytes: *mut [u8], peer: usize) -> Outcome<Request> {
        let int = |number: usize| c_int::try_from(number).map_err(|_| format!("{number} is too large for MPI"));
        let (Constants { world, byte, .. }, mut request) = (&self.constants, Request::default());
        let (count, peer) = (int(bytes.len())?, int(peer)?);
        // SAFETY: the caller keeps the bytes alive, and a `Request` has the size and alignment for any `H`.
        self.check(unsafe { call(bytes.cast(), count, *byte, peer, 0, *world, (&raw mut request.0).cast()) })?;
        Ok(request)
    }
}

impl<H: Copy> Mpi for Binding<H> {
    fn place(&self) -> Outcome<(usize, usize)> {
        let ask = |query: Query<H>| {
            let mut answer = 0;
            // SAFETY: MPI is running, and the query writes one `int`.
            self.check(unsafe { query(self.constants.world, &raw mut answer) }).map(|()| answer as usize)
        };
        Ok((ask(self.comm_rank)?, ask(self.comm_size)?))
    }

    unsafe fn send(&self, bytes: *const [u8], to: usize) -> Outcome<Request> {
        // SAFETY: the caller's promise; a send only reads.
        unsafe { self.begin(self.isend, bytes.cast_mut(), to) }
    }

    unsafe fn receive(&self, bytes: *mut [u8], from: usize) -> Outcome<Request> {
        // SAFETY: the caller's promise.
        unsafe { self.begin(self.irecv, bytes, from) }
    }

    unsafe fn test(&self, request: &mut Request) -> Outcome<bool> {
        let mut complete = 0;
        // SAFETY: the request is live by the caller's promise.
        let code = unsafe { (self.test)((&raw mut request.0).cast(), &raw mut complete, self.constants.status_ignore) };
        self.check(code).map(|()| complete != 0)
    }

    fn finalize(self: Box<Self>) {
        // SAFETY: MPI is running, and no call can follow one that consumes the binding.
        unsafe { (self.finalize)() };
    }
}
