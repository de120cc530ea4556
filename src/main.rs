//! The `frostline` command.

/// glibc keeps freed batches in an arena for each thread, which takes a process past its budgets.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// The allocator returns freed memory only during later allocations. Without this, an idle process
/// would keep what its last burst of work took.
#[expect(clippy::disallowed_methods, reason = "no test runs the clock of this thread")]
fn return_freed_memory() {
    loop {
        std::thread::sleep(std::time::Duration::from_secs(10));
        mimalloc::collect(true);
    }
}

fn main() -> std::process::ExitCode {
    std::thread::spawn(return_freed_memory);
    frostline::cli::main()
}
