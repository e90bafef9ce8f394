//! Go's flag syntax on clap: each flag is rewritten as `--name=value`, which clap then parses.

use std::error::Error as _;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use clap::error::{ContextKind, ErrorKind};
use clap::{Arg, ArgAction, Args, FromArgMatches};

use super::fatal::program;
use super::{Fatal, Flags, value};
use crate::input;

/// Fortio's flags that mean nothing here, and whether each takes a value.
const IGNORED: &[(&str, bool)] = &[
    ("config-port", true),
    ("httpccch", false),
    ("init", true),
    ("logger-file-line", false),
    ("logger-force-color", false),
    ("logger-goroutine", false),
    ("logger-json", false),
    ("logger-no-color", false),
    ("logger-timestamp", false),
    ("pprof", false),
    ("profile", true),
    ("proxy-all-headers", false),
    ("static-dir", true),
    ("sync", true),
    ("sync-interval", true),
    ("udp-async", false),
];

pub(super) struct Line {
    pub(super) flags: Flags,
    pub(super) args: Vec<String>,
    /// The flags that have another value than their default.
    pub(super) given: Vec<Arg>,
    pub(super) ignored: Vec<String>,
    pub(super) wants_help: bool,
}

/// All flags as declared, where a boolean is a switch.
pub(super) fn declared() -> clap::Command {
    Flags::augment_args(clap::Command::new("loadgen"))
}

pub(super) fn is_switch(arg: &Arg) -> bool {
    matches!(arg.get_action(), ArgAction::SetTrue)
}

pub(super) fn parse(
    mut words: impl Iterator<Item = OsString>,
    flags_anywhere: bool,
    is_remote: bool,
) -> Result<Line, Fatal> {
    let declared = declared();
    let (mut rewritten, mut args, mut ignored) = (Vec::new(), Vec::new(), Vec::new());
    let (mut given, mut wants_help) = (Vec::<Arg>::new(), false);
    while let Some(word) = words.next() {
        if word == "--" {
            break;
        }
        let Some((name, inline)) = split(&word) else {
            args.push(word);
            match flags_anywhere {
                true => continue,
                false => break,
            }
        };
        if name == "h" || name == "help" {
            wants_help = true;
            break;
        }
        let known = declared.get_arguments().find(|arg| {
            let mut aliases = arg.get_all_aliases().into_iter().flatten();
            arg.get_long() == Some(&name) || aliases.any(|alias| alias == name)
        });
        let takes_value = match (known, IGNORED.iter().find(|(other, _)| *other == name)) {
            (Some(arg), _) => !is_switch(arg),
            (None, Some(&(_, takes_value))) => takes_value,
            (None, None) => return Err(unknown(&declared, &name)),
        };
        let value = match inline {
            Some(value) => value.to_owned(),
            None if !takes_value => "true".into(),
            None => words
                .next()
                .ok_or_else(|| Fatal::flag(format!("flag needs an argument: -{name}")))?,
        };
        if let Some(arg) = known {
            given.retain(|earlier| earlier.get_id() != arg.get_id());
            given.extend((!is_default(arg, &value)).then(|| arg.clone()));
            if let Some(path) = value.to_str().and_then(|value| value.strip_prefix('@'))
                && name == "H"
                && !is_remote
            {
                rewritten.extend(header_flags(path)?);
                continue;
            }
            let mut flag = OsString::from(format!("--{name}="));
            flag.push(value);
            rewritten.push(flag);
        } else {
            ignored.push(name);
        }
    }
    let args = args.into_iter().chain(words).map(|word| {
        word.into_string()
            .map_err(|word| Fatal::usage(format!("the argument {word:?} is not UTF-8")))
    });
    let mut flags = resolve(declared, rewritten).map_err(|error| invalid(&error))?;
    flags.is_remote = is_remote;
    flags.grpc.expand_call()?;
    Ok(Line {
        flags,
        args: args.collect::<Result<_, _>>()?,
        given,
        ignored,
        wants_help,
    })
}

/// curl's `-H @path`: a flag for each line. A message does not quote the line, which may be a secret.
fn header_flags(path: &str) -> anyhow::Result<Vec<OsString>> {
    let text = input::text(path)?;
    let lines = input::lines(&text).filter(|(_, line)| !line.is_empty() && !line.starts_with('#'));
    let flag = |(number, line)| match value::header(line) {
        Ok(_) => Ok(format!("--H={line}").into()),
        Err(why) => anyhow::bail!("{path}: line {number}: {why}"),
    };
    let flags = lines.map(flag).collect::<anyhow::Result<Vec<_>>>()?;
    anyhow::ensure!(!flags.is_empty(), "{path} has no header");
    Ok(flags)
}

/// Scripts spell defaults out, as in `-keepalive=True`, whether or not the flag applies.
fn is_default(arg: &Arg, value: &OsStr) -> bool {
    let default = arg.get_default_values().first().and_then(|it| it.to_str());
    match (is_switch(arg), value.to_str()) {
        (true, Some(text)) => value::boolean(text) == value::boolean(default.unwrap_or("false")),
        (false, text @ Some(_)) => text == default,
        (_, None) => false,
    }
}

/// The name and the inline value of `-name`, `--name` or `-name=value`.
fn split(word: &OsStr) -> Option<(String, Option<&OsStr>)> {
    let rest = word
        .as_bytes()
        .strip_prefix(b"-")
        .filter(|r| !r.is_empty())?;
    let rest = rest.strip_prefix(b"-").unwrap_or(rest);
    let mut parts = rest.splitn(2, |&byte| byte == b'=');
    let name = String::from_utf8_lossy(parts.next()?).into_owned();
    Some((name, parts.next().map(OsStr::from_bytes)))
}

fn resolve(declared: clap::Command, words: Vec<OsString>) -> Result<Flags, clap::Error> {
    let with_value = |arg: Arg| match is_switch(&arg) {
        true => {
            let default = arg.get_default_values().first().cloned();
            arg.action(ArgAction::Set)
                .value_parser(value::boolean)
                .default_value(default.unwrap_or("false".into()))
        }
        false => arg,
    };
    let mut matches = declared
        .no_binary_name(true)
        .disable_help_flag(true)
        .args_override_self(true)
        .mut_args(with_value)
        .try_get_matches_from(words)?;
    Flags::from_arg_matches_mut(&mut matches)
}

fn unknown(declared: &clap::Command, name: &str) -> Fatal {
    let names = declared.get_arguments().filter_map(Arg::get_long);
    let nearest = names
        .map(|known| (likeness(name, known), known))
        .max_by(|a, b| a.0.total_cmp(&b.0));
    let advice = match nearest {
        Some((likeness, known)) if likeness > 0.8 => format!("Did you mean -{known}?"),
        _ => format!("Run `{} help` for the flags.", program()),
    };
    Fatal::flag(format!("flag provided but not defined: -{name}\n{advice}"))
}

/// Jaro's measure misses two swapped letters in a short name.
fn likeness(given: &str, known: &str) -> f64 {
    match strsim::damerau_levenshtein(given, known) {
        1 if given.len() > 2 => 1.0,
        _ => strsim::jaro(given, known),
    }
}

/// Words clap's error as Go would, with the reason added.
fn invalid(error: &clap::Error) -> Fatal {
    let context = |kind| error.get(kind).map(ToString::to_string);
    let (Some(flag), Some(value)) = (
        context(ContextKind::InvalidArg),
        context(ContextKind::InvalidValue),
    ) else {
        return Fatal::flag(match error.kind() {
            ErrorKind::InvalidUtf8 => "a flag's value is not UTF-8".to_owned(),
            _ => error.to_string(),
        });
    };
    let flag = flag.split(' ').next().unwrap_or("").trim_start_matches('-');
    let reason = match (error.source(), context(ContextKind::ValidValue)) {
        (Some(reason), _) => reason.to_string(),
        (None, Some(choices)) if !choices.is_empty() => format!("expected one of {choices}"),
        (None, _) => "expected a value".to_owned(),
    };
    Fatal::flag(format!(
        "invalid value {value:?} for flag -{flag}: {reason}"
    ))
}
