//! From the words of a command line to a command, its flags and its arguments.

use std::ffi::OsString;

use super::command::{Command, find_command};
use super::fatal::Fatal;
use super::flags::Flags;
use super::{syntax, unused, value};

const HELP_FLAGS: [&str; 4] = ["-h", "-help", "--h", "--help"];

/// A parsed command line.
pub(crate) struct Invocation {
    pub(crate) command: Command,
    pub(crate) flags: Flags,
    /// The words that are not flags.
    pub(crate) args: Vec<String>,
}

/// Parses the words of a command line, the program's name first, and sets the log level.
pub(crate) fn parse(words: impl Iterator<Item = OsString>) -> Result<Invocation, Fatal> {
    let mut words = words.skip(1);
    let name = words.next().unwrap_or_default();
    let name = name.to_string_lossy();
    let command = match &*name {
        name if HELP_FLAGS.contains(&name) => Command::Help,
        "-version" | "--version" => Command::Version,
        _ => find_command(&name)?,
    };
    let line = syntax::parse(words, command.takes_flags_anywhere(), false)?;
    crate::log::init(&line.flags.log);
    for flag in line.ignored {
        log!(
            Warning,
            "-{flag} is accepted for Fortio's sake, and has no effect"
        );
    }
    let (command, args) = match line.wants_help {
        true => (Command::Help, vec![name.into_owned()]),
        false => (command, line.args),
    };
    unused::check(command, &line.flags, &args, &line.given)?;
    Ok(Invocation {
        command,
        flags: line.flags,
        args,
    })
}

impl Flags {
    /// Parses and checks the flags of a run that was asked for over HTTP, such as `["-qps=100", "-uniform"]`.
    pub(crate) fn parse(
        words: impl IntoIterator<Item = impl Into<OsString>>,
        target: &str,
    ) -> Result<Self, Fatal> {
        let line = syntax::parse(words.into_iter().map(Into::into), false, true)?;
        if let Some(word) = line.args.first() {
            return Err(Fatal::usage(format!("{word:?} is not a flag")));
        }
        unused::check(
            Command::Load,
            &line.flags,
            &[target.to_owned()],
            &line.given,
        )?;
        Ok(line.flags)
    }
}

/// The single target of `command`.
pub(crate) fn one_target<'a>(args: &'a [String], wanted: &str) -> Result<&'a str, Fatal> {
    let problem = match args {
        [target] => return Ok(target.trim_start()),
        [] => format!("the target is missing; give {wanted}"),
        [word, ..] if value::boolean(word).is_ok() => {
            format!("{word:?} was taken as the target; a boolean flag is written -flag={word}")
        }
        [_, word, ..] if word.starts_with('-') => {
            format!("the flag {word} comes after the target; put all flags before it")
        }
        [_, word, ..] => format!("unexpected argument {word:?}; give one target, after the flags"),
    };
    Err(Fatal::usage(problem))
}
