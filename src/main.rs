//! The `ftc` command.

#![forbid(unsafe_code)]

mod cli;

fn main() -> std::process::ExitCode {
    // A library's panic on a damaged file reaches the user as an error.
    let print = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if !ftc_formats::panics::are_contained() {
            print(panic);
        }
    }));
    cli::main()
}
