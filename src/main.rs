//! The `ftc` command.

#![deny(unsafe_code)]

fn main() -> std::process::ExitCode {
    for (name, value) in ftc_cuda::NCCL_SETTINGS.into_iter().filter(|(name, _)| std::env::var_os(name).is_none()) {
        #[expect(unsafe_code, reason = "NCCL has no other way to be told")]
        // SAFETY: there is no other thread yet.
        unsafe {
            std::env::set_var(name, value);
        }
    }
    ftc::internal::hide_contained_panics();
    ftc::internal::command(std::env::current_exe().ok(), std::env::args_os().collect()).into()
}
