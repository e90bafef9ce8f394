//! How the policy commands read their input and write their output.

use std::io::{self, Read, Write};
use std::path::Path;

use culvert_policy::NO_POLICIES_HELP;
use culvert_yaml::{Diagnostics, File};

/// Reads a file, or standard input for `-`.
pub(super) fn read_file(path: &Path) -> Result<File, Diagnostics> {
    if path != Path::new("-") {
        return File::read(path);
    }
    let mut file = File::new("<stdin>", []);
    // One byte more than the limit, so that decoding refuses the input and does not cut it short.
    match io::stdin()
        .take(culvert_yaml::MAX_BYTES as u64 + 1)
        .read_to_end(&mut file.bytes)
    {
        Ok(_) => Ok(file),
        Err(error) => Err(file.error(format!("cannot be read: {error}"))),
    }
}

pub(super) fn read_policies(paths: &[impl AsRef<Path>]) -> anyhow::Result<Vec<File>> {
    let mut files = Vec::new();
    for path in paths.iter().map(AsRef::as_ref) {
        match path.is_dir() {
            true => files.extend(culvert_yaml::read_path(path, NO_POLICIES_HELP)?),
            false => files.push(read_file(path)?),
        }
    }
    Ok(files)
}

/// Writes to standard output. A closed pipe is the reader's choice, and no error.
pub(super) fn print(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> anyhow::Result<()> {
    let mut out = io::BufWriter::new(io::stdout().lock());
    match write(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(anyhow::Error::new(error).context("cannot write to standard output"))
        }
        _ => Ok(()),
    }
}

/// Writes a line to standard error, if it is still open.
pub(super) fn note(message: impl std::fmt::Display) {
    let _ = writeln!(io::stderr(), "{message}");
}

pub(super) fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
