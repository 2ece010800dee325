//! The `ftc` command.

#![deny(unsafe_code)]

mod cli;

fn main() -> std::process::ExitCode {
    for (name, value) in ftc_cuda::NCCL_SETTINGS.into_iter().filter(|(name, _)| std::env::var_os(name).is_none()) {
        #[expect(unsafe_code, reason = "NCCL has no other way to be told")]
        // SAFETY: there is no other thread yet.
        unsafe {
            std::env::set_var(name, value);
        }
    }
    // A library's panic on a damaged file reaches the user as an error.
    let print = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if !ftc_formats::panics::are_contained() {
            print(panic);
        }
    }));
    cli::main()
}
