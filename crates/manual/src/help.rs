//! Reads help in clap's layout, or in that of Go's `flag` package.

use std::ffi::OsString;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

/// One command's help.
#[derive(Debug, Default, PartialEq)]
pub struct Page {
    /// The program's name, and the subcommands that lead here.
    pub words: Vec<String>,
    /// What it does, in a line.
    pub about: String,
    /// What it takes besides flags.
    pub arguments: Vec<Flag>,
    /// Its flags, in the help's order.
    pub flags: Vec<Flag>,
    /// The text under `Example:` or `Examples:`.
    pub examples: String,
    /// Paragraphs that stand under no heading.
    pub notes: String,
    /// Its subcommands, but for `help`.
    pub commands: Vec<Self>,
}

/// A flag, or an argument.
#[derive(Debug, Default, PartialEq)]
pub struct Flag {
    /// Each spelling, with its dashes. An argument has none.
    pub names: Vec<String>,
    /// What the help calls its value, unless it is a switch.
    pub value: Option<String>,
    /// What it does.
    pub about: String,
    /// The heading that it stands under.
    pub heading: String,
}

impl Page {
    /// Asks `program` for its help, and for that of every subcommand. The words of an `emulator` go before it.
    pub fn read(emulator: &[OsString], program: &Path) -> Result<Self> {
        let name = program
            .file_name()
            .context("a program has a name")?
            .to_string_lossy();
        Self::ask(
            &[emulator, &[program.into()]].concat(),
            vec![name.into_owned()],
        )
    }

    fn ask(start: &[OsString], words: Vec<String>) -> Result<Self> {
        let output = Command::new(&start[0])
            .args(&start[1..])
            .args(&words[1..])
            .arg("--help")
            .env_clear()
            .output();
        let output = output.with_context(|| format!("cannot run {}", start[0].display()))?;
        ensure!(
            output.status.success(),
            "`{} --help` failed",
            words.join(" ")
        );
        let mut page = Self::parse(words, &String::from_utf8(output.stdout)?);
        for command in &mut page.commands {
            *command = Self::ask(start, std::mem::take(&mut command.words))?;
        }
        Ok(page)
    }

    /// This page, and then all those under it.
    pub fn all(&self) -> Vec<&Self> {
        [self]
            .into_iter()
            .chain(self.commands.iter().flat_map(Self::all))
            .collect()
    }

    /// Subcommands come with nothing but their words.
    fn parse(words: Vec<String>, text: &str) -> Self {
        let mut lines = text.lines().filter(|line| !line.trim().is_empty());
        let about = lines.next().unwrap_or_default().to_owned();
        let (mut page, mut heading) = (
            Self {
                words,
                about,
                ..Self::default()
            },
            "",
        );
        for line in lines {
            let (entry, indent) = (line.trim(), line.len() - line.trim_start().len());
            match heading {
                _ if indent == 0 && entry.ends_with(':') => heading = entry.trim_end_matches(':'),
                _ if entry.starts_with("Usage:") => heading = "Usage",
                _ if indent == 0 => page.notes += &format!("{entry}\n"),
                "Usage" => {}
                "Example" | "Examples" => page.examples += &format!("{line}\n"),
                "Commands" => page.add_command(entry),
                "Arguments" => add(&mut page.arguments, heading, entry, indent),
                _ => add(&mut page.flags, heading, entry, indent),
            }
        }
        page
    }

    fn add_command(&mut self, entry: &str) {
        let (name, about) = entry.split_once(' ').unwrap_or((entry, ""));
        if self.words.len() > 1 && self.words.last().is_some_and(|own| own == name) {
            // loadgen lists the command that was asked about.
            about.trim().clone_into(&mut self.about);
        } else if name != "help" {
            let words = [&self.words[..], &[name.to_owned()]].concat();
            self.commands.push(Self {
                words,
                ..Self::default()
            });
        }
    }
}

/// Starts an entry, or goes on with the last one's text.
fn add(list: &mut Vec<Flag>, heading: &str, entry: &str, indent: usize) {
    /// That of a long flag with no short form. Text is further in.
    const DEEPEST_ENTRY: usize = 6;

    if let Some(last) = list.last_mut().filter(|_| indent > DEEPEST_ENTRY) {
        last.about = format!("{}\n\n{entry}", last.about).trim().to_owned();
        return;
    }
    let (spelling, about) = entry.split_once("  ").unwrap_or((entry, ""));
    let words = spelling
        .split([' ', ','])
        .filter(|word| word.starts_with('-'));
    let names = Vec::from_iter(words.map(str::to_owned));
    let value = names.last().map_or(spelling, |name| {
        spelling.rsplit_once(name).unwrap_or_default().1
    });
    let value = value.trim_matches([' ', '<', '>', '[', ']', '.']);
    list.push(Flag {
        names,
        value: (!value.is_empty()).then(|| value.to_owned()),
        about: about.trim().to_owned(),
        heading: heading.to_owned(),
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    fn flags(page: &Page) -> Vec<String> {
        let line =
            |flag: &Flag| format!("{} {:?} {}", flag.names.join("|"), flag.value, flag.about);
        page.arguments.iter().chain(&page.flags).map(line).collect()
    }

    #[test]
    fn reads_both_of_claps_layouts() {
        let text = "Does it\n\nUsage: a b [OPTIONS]\n\nCommands:\n  c     See\n  help  Print\n\n\
            Arguments:\n  <PATH>...  Where\n\nOne request:\n  -H, --header <NAME: VALUE>  Sent\n      --all\n          One\n          \n          Two\n\n\
            Exits with 1.\n\nExample:\n  a b --all\n";
        let page = Page::parse(vec!["a".into(), "b".into()], text);
        assert_eq!(
            flags(&page),
            [
                r#" Some("PATH") Where"#,
                r#"-H|--header Some("NAME: VALUE") Sent"#,
                "--all None One\n\nTwo"
            ]
        );
        assert_eq!(
            [page.about, page.notes, page.examples],
            ["Does it", "Exits with 1.\n", "  a b --all\n"]
        );
        assert_eq!(
            Vec::from_iter(page.commands.iter().map(|it| it.words.join(" "))),
            ["a b c"]
        );
    }

    #[test]
    fn reads_gos_layout() {
        let text = "a 1.0: all\n\nCommands:\n  load      Send\n\nLoad:\n  -c, -conns count\n        How many\n  -uniform\n        Spread\n";
        let page = Page::parse(vec!["a".into(), "load".into()], text);
        assert_eq!(
            flags(&page),
            [
                r#"-c|-conns Some("count") How many"#,
                "-uniform None Spread"
            ]
        );
        assert_eq!((page.about.as_str(), page.commands.len()), ("Send", 0));
    }
}
