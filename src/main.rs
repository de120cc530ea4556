//! The `frostline` command.

/// glibc keeps freed batches in an arena for each thread, which takes a process past its budgets.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    frostline::cli::main()
}
