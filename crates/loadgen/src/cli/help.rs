//! The help text, in the layout of Go's `flag` package.

use std::fmt::Write;

use clap::{Arg, ValueEnum};

use super::command::find_command;
use super::fatal::program;
use super::{Command, Fatal, syntax};

/// The help for `command`, or for the whole program.
pub(crate) fn help(command: Option<&str>) -> Result<String, Fatal> {
    let command = command.map(find_command).transpose()?;
    let program = program();
    let mut text = format!(
        "{program} {}: a load generator and echo server that takes Fortio's command line\n\n\
         Usage: {program} COMMAND [flags] [target]\n\nCommands:\n",
        crate::VERSION
    );
    let commands = command.as_slice();
    let commands = match commands.is_empty() {
        true => Command::value_variants(),
        false => commands,
    };
    for value in commands.iter().filter_map(Command::to_possible_value) {
        let about = value.get_help().map(ToString::to_string);
        let _ = writeln!(
            text,
            "  {:10}{}",
            value.get_name(),
            about.unwrap_or_default()
        );
    }
    text += "\nExamples:\n";
    for command in commands {
        let _ = writeln!(text, "  {program} {}", command.usage().0);
    }
    text += "\nFlags go before the target, as -name value or -name=value. \
             A boolean is -name or -name=false.\n";

    let declared = syntax::declared();
    let is_listed =
        |arg: &&Arg| commands.iter().any(|command| command.lists(arg)) && !arg.is_hide_set();
    let listed = Vec::from_iter(declared.get_arguments().filter(is_listed));
    let mut headings = Vec::new();
    for heading in listed.iter().filter_map(|arg| arg.get_help_heading()) {
        if !headings.contains(&heading) {
            headings.push(heading);
            let _ = writeln!(text, "\n{heading}:");
            let under = listed
                .iter()
                .filter(|arg| arg.get_help_heading() == Some(heading));
            text.extend(under.copied().map(describe));
        }
    }
    Ok(text)
}

fn describe(arg: &Arg) -> String {
    let mut text = format!("  -{}", arg.get_long().unwrap_or_default());
    for alias in arg.get_all_aliases().into_iter().flatten() {
        let _ = write!(text, ", -{alias}");
    }
    if let (false, Some([name, ..])) = (syntax::is_switch(arg), arg.get_value_names()) {
        let _ = write!(text, " {}", name.to_lowercase());
    }
    let about = arg.get_help().map(ToString::to_string);
    let _ = write!(text, "\n        {}", about.unwrap_or_default());
    let default = arg.get_default_values().first().and_then(|d| d.to_str());
    if let Some(default) = default.filter(|d| !["", "0", "false"].contains(d)) {
        let _ = write!(text, " (default {default})");
    }
    text + "\n"
}
