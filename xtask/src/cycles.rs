//! `cargo xtask cycles`: finds files of one crate that depend on each other.
//!
//! File A depends on file B if A names an item that B defines, in a private `use` or anywhere in
//! its code. Names are followed through re-exports to the file that defines them. These do not count:
//!
//! - `mod` and `pub use`, so a parent that only declares and re-exports its children is in no cycle;
//! - anything under `#[cfg(test)]`, and links in documentation;
//! - calls of methods and macros, since finding their definitions takes a compiler.
//!
//! A name that comes through `pub use child::*` is taken to be the parent's own.
//!
//! A parent that defines what its children use, and also uses them, is in a cycle. Move the shared
//! items to a file of their own.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail};
use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// Find import cycles between the files of a crate
#[derive(clap::Args, Default)]
#[command(after_help = "Example:\n  cargo xtask cycles crates/policy")]
pub(crate) struct Cycles {
    /// The folders of the crates [default: all of them]
    crates: Vec<PathBuf>,
}

impl Cycles {
    pub(crate) fn run(mut self) -> Result<()> {
        let sh = crate::shell::workspace()?;
        if self.crates.is_empty() {
            self.crates = sh.read_dir("crates")?;
            self.crates
                .extend(["benches", "fuzz", "xtask"].map(PathBuf::from));
        }
        let mut report = String::new();
        for dir in &self.crates {
            let src = sh.current_dir().join(dir).join("src");
            for root in ["lib.rs", "main.rs"] {
                if !src.join(root).exists() {
                    continue;
                }
                let read = |file: &Path| fs::read_to_string(src.join(file)).ok();
                for cycle in cycles(root, &read)? {
                    write!(report, "\nin {}:\n{cycle}", dir.display())?;
                }
            }
        }
        if !report.is_empty() {
            bail!("these files depend on each other\n{report}");
        }
        Ok(())
    }
}

/// The segments of a path, such as `crate::a::B`, or of a module's name from the crate's root.
type Segments = Vec<String>;

/// Gives the text of a file, by its path in `src`.
type Read<'a> = &'a dyn Fn(&Path) -> Option<String>;

/// Describes each group of files that depend on each other, with the names that join them.
fn cycles(root: &str, read: Read<'_>) -> Result<Vec<String>> {
    let mut krate = Crate::default();
    krate.load(&[], &[root.into()], read)?;
    let graph = krate.dependencies();
    let reachable = |from| {
        let (mut seen, mut next) = (BTreeSet::new(), vec![from]);
        while let Some(file) = next.pop() {
            let edges = graph.keys().filter(|(user, _)| *user == file);
            next.extend(edges.map(|(_, used)| *used).filter(|it| seen.insert(*it)));
        }
        seen
    };
    // The files of one cycle all reach the same files, and those of two cycles never do.
    let mut cycles = BTreeMap::<_, String>::new();
    for ((user, used), names) in &graph {
        let files = reachable(*used);
        if files.contains(user) {
            let names = Vec::from_iter(names.iter().copied()).join(", ");
            let (user, used) = (user.display(), used.display());
            let cycle = cycles.entry(files).or_default();
            writeln!(cycle, "  {user} uses {used}: {names}")?;
        }
    }
    Ok(cycles.into_values().collect())
}

#[derive(Default)]
struct Crate {
    modules: BTreeMap<Segments, Module>,
}

#[derive(Default)]
struct Module {
    file: PathBuf,
    /// What each name that `use` brings in stands for.
    imports: BTreeMap<String, Segments>,
    /// The paths that its code names.
    paths: BTreeSet<Segments>,
}

/// What a path leads to.
enum Target<'a> {
    Module(Segments),
    Item { file: &'a Path, name: &'a str },
}

impl Crate {
    /// Reads `module` and its children, from the first of `files` that exists.
    fn load(&mut self, module: &[String], files: &[PathBuf], read: Read<'_>) -> Result<()> {
        // A module with `#[path]` is in neither place, and is taken to be empty.
        let found = files.iter().find_map(|it| Some((it, read(it)?)));
        let (file, text) = found.unwrap_or((&files[0], String::new()));
        let tokens = text
            .parse()
            .map_err(|error| anyhow!("{}: {error}", file.display()))?;
        self.scan(module, file, tokens, read)
    }

    fn scan(
        &mut self,
        module: &[String],
        file: &Path,
        tokens: TokenStream,
        read: Read<'_>,
    ) -> Result<()> {
        self.module(module).file = file.into();
        let tokens = Vec::from_iter(tokens);
        let mut rest = &tokens[..];
        let mut is_public = false;
        while let Some((token, after)) = rest.split_first() {
            rest = after;
            let was_public = std::mem::take(&mut is_public);
            match (token, after) {
                (_, [TokenTree::Group(attribute), ..])
                    if is(token, "#")
                        && attribute.to_string().replace(' ', "") == "[cfg(test)]" =>
                {
                    let end = after.iter().position(|it| is(it, ";") || is_block(it));
                    rest = &after[end.unwrap_or(after.len())..];
                    rest = rest.get(1..).unwrap_or_default();
                }
                (_, [TokenTree::Ident(name), body, tail @ ..]) if is(token, "mod") => {
                    let child = [module, &[name.to_string()]].concat();
                    if let TokenTree::Group(body) = body {
                        self.scan(&child, file, body.stream(), read)?;
                    } else {
                        let dir = PathBuf::from_iter(&child);
                        let files = [dir.with_extension("rs"), dir.join("mod.rs")];
                        self.load(&child, &files, read)?;
                    }
                    rest = tail;
                }
                (_, [next, ..]) if is(token, "use") && !is(next, "<") => {
                    let end = after.iter().position(|it| is(it, ";"));
                    let (tree, tail) = after.split_at(end.unwrap_or(after.len()));
                    self.module(module).import(Vec::new(), tree, was_public);
                    rest = tail;
                }
                _ if is(token, "pub") => is_public = true,
                // What follows a dot is a field or a method, unless the dot is part of `..`.
                (_, [next, tail @ ..])
                    if is(token, ".") && !matches!(next, TokenTree::Group(_)) =>
                {
                    rest = tail;
                }
                (TokenTree::Group(group), _) => {
                    is_public = was_public;
                    self.scan(module, file, group.stream(), read)?;
                }
                (TokenTree::Ident(first), _) => {
                    let mut path = vec![first.to_string()];
                    while let [a, b, TokenTree::Ident(next), tail @ ..] = rest
                        && is(a, ":")
                        && is(b, ":")
                    {
                        path.push(next.to_string());
                        rest = tail;
                    }
                    self.module(module).paths.insert(path);
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn module(&mut self, name: &[String]) -> &mut Module {
        self.modules.entry(name.to_vec()).or_default()
    }

    /// The names that one file uses from another, for each such pair.
    fn dependencies(&self) -> BTreeMap<(&Path, &Path), BTreeSet<&str>> {
        let mut graph = BTreeMap::<_, BTreeSet<_>>::new();
        for (name, module) in &self.modules {
            for path in &module.paths {
                if let Some(Target::Item { file, name }) = self.resolve(name, path, 0)
                    && file != module.file
                {
                    graph.entry((&*module.file, file)).or_default().insert(name);
                }
            }
        }
        graph
    }

    /// Follows `path` from the module `from`. A local name or another crate's leads nowhere.
    fn resolve<'a>(&'a self, from: &[String], path: &'a [String], depth: u8) -> Option<Target<'a>> {
        // `use name::name` would otherwise be followed for ever.
        if depth > 8 {
            return None;
        }
        let mut at = from.to_vec();
        for (index, name) in path.iter().enumerate() {
            let module = self.modules.get(&at)?;
            let child = [&at[..], std::slice::from_ref(name)].concat();
            let is_child = self.modules.contains_key(&child);
            let is_last = index + 1 == path.len();
            match (name.as_str(), module.imports.get(name)) {
                ("crate", _) => at.clear(),
                ("super", _) => drop(at.pop()),
                ("self", _) => {}
                // A function may be re-exported under the name of its module.
                (_, Some(import)) if is_last || !is_child => {
                    match self.resolve(&at, import, depth + 1)? {
                        Target::Module(module) => at = module,
                        item => return Some(item),
                    }
                }
                _ if is_child => at = child,
                _ if index == 0 => return None,
                _ => {
                    let file = &module.file;
                    return Some(Target::Item { file, name });
                }
            }
        }
        Some(Target::Module(at))
    }
}

impl Module {
    /// Notes the names in `tree`, which is what follows `use` and the segments in `path`.
    fn import(&mut self, mut path: Segments, tree: &[TokenTree], is_public: bool) {
        let (tree, alias) = match tree {
            [tree @ .., keyword, alias] if is(keyword, "as") => (tree, Some(alias.to_string())),
            _ => (tree, None),
        };
        for token in tree {
            if let TokenTree::Group(list) = token {
                let list = Vec::from_iter(list.stream());
                for tree in list.split(|it| is(it, ",")).filter(|it| !it.is_empty()) {
                    self.import(path.clone(), tree, is_public);
                }
                return;
            }
            if !is(token, ":") && (path.is_empty() || !is(token, "self")) {
                path.push(token.to_string());
            }
        }
        if !is_public {
            self.paths.insert(path.clone());
        }
        if let Some(name) = alias.or(path.last().cloned()).filter(|name| name != "*") {
            self.imports.insert(name, path);
        }
    }
}

fn is(token: &TokenTree, text: &str) -> bool {
    match token {
        TokenTree::Ident(ident) => ident == text,
        TokenTree::Punct(punct) => text.chars().eq([punct.as_char()]),
        _ => false,
    }
}

fn is_block(token: &TokenTree) -> bool {
    matches!(token, TokenTree::Group(group) if group.delimiter() == Delimiter::Brace)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The cycles of a crate with the modules `a` and `b`.
    fn check(root: &str, a: &str, b: &str) -> String {
        let read = |file: &Path| match file.to_str()? {
            "lib.rs" => Some(format!("mod a; pub mod b; {root}")),
            "a.rs" => Some(a.to_owned()),
            "b/mod.rs" => Some(b.to_owned()),
            _ => None,
        };
        cycles("lib.rs", &read).unwrap().concat()
    }

    #[test]
    fn a_cycle_is_found_however_the_name_is_reached() {
        for (root, b) in [
            ("", "use crate::a::A;"),
            ("", "use super::{a::{self, A as Other}};"),
            ("", "use crate::a; fn f() { println!(\"{}\", a::A); }"),
            ("", "fn f() -> S { S { ..crate::a::A::new() } }"),
            ("", "mod inner { use super::super::a::A; }"),
            ("", "#[cfg(test)] mod tests {} use crate::a::A;"),
            ("pub(crate) use a::A as Other;", "use crate::Other;"),
        ] {
            assert_eq!(
                check(root, "use crate::b::B;", b),
                "  a.rs uses b/mod.rs: B\n  b/mod.rs uses a.rs: A\n",
                "{b}"
            );
        }
    }

    #[test]
    fn tests_comments_and_other_crates_do_not_count() {
        for b in [
            "#[cfg(test)] mod tests { use crate::a::A; }",
            "#[cfg(test)] use crate::a::A;",
            "/// See [`crate::a::A`].\nstruct B;",
            "use other::a::A; use name::name; fn f() { name(a::A) }",
        ] {
            assert_eq!(check("", "use crate::b::B;", b), "", "{b}");
        }
    }

    #[test]
    fn a_parent_is_in_a_cycle_only_if_it_uses_a_child_that_uses_it() {
        let a = "use crate::Shared;";
        assert_eq!(check("pub use a::A; struct Shared;", a, ""), "");
        assert_eq!(
            check("pub use a::A; struct Shared(A);", a, ""),
            "  a.rs uses lib.rs: Shared\n  lib.rs uses a.rs: A\n"
        );
    }
}
