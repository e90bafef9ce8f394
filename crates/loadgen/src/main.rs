//! The `loadgen` program.

fn main() -> std::process::ExitCode {
    culvert_loadgen::main()
}
