//! A service's types from files, for a server without reflection.

use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use prost_reflect::DescriptorPool;
use protox::file::{
    ChainFileResolver, File, FileResolver, GoogleFileResolver, IncludeFileResolver,
};

use crate::cli::GrpcFlags;
use crate::input;

/// Those of `-proto` or `-protoset`, if either is given.
pub(super) fn types(flags: &GrpcFlags) -> anyhow::Result<Option<DescriptorPool>> {
    match (&*flags.proto, &*flags.protoset) {
        ("", "") => Ok(None),
        ("", path) => {
            // The set may leave out Google's well-known types, which this pool has.
            let mut pool = DescriptorPool::global();
            pool.decode_file_descriptor_set(&*input::bytes(path)?).with_context(|| {
                format!("{path} is not a whole descriptor set, as from `protoc --include_imports -o`")
            })?;
            Ok(Some(pool))
        }
        (path, _) => compile(Path::new(path), &flags.import_paths).map(Some),
    }
}

/// As in ghz, imports are also looked for beside the file and in the working directory.
fn compile(path: &Path, import_paths: &[String]) -> anyhow::Result<DescriptorPool> {
    if let Some(missing) = import_paths.iter().find(|it| !Path::new(it).is_dir()) {
        anyhow::bail!("-import-paths names {missing}, which is not a directory");
    }
    let is_found = path.is_file()
        || import_paths
            .iter()
            .any(|it| Path::new(it).join(path).is_file());
    ensure!(is_found, "cannot find -proto {}", path.display());
    let beside = path.parent().filter(|folder| folder.is_dir());
    let folders = import_paths
        .iter()
        .map(Path::new)
        .chain(beside)
        .chain([Path::new(".")]);
    let mut resolver = ChainFileResolver::new();
    folders.for_each(|folder| resolver.add(Folder(folder.to_owned())));
    resolver.add(GoogleFileResolver::new());
    let mut compiler = protox::Compiler::with_file_resolver(resolver);
    let compiled = compiler.open_file(path).map(|it| it.descriptor_pool());
    // Only this form has the line.
    compiled.map_err(|error| anyhow!("cannot compile -proto {}: {error:?}", path.display()))
}

/// Reads files as all others are read, since protox takes a byte-order mark for a mistake.
struct Folder(PathBuf);

impl FileResolver for Folder {
    fn resolve_path(&self, path: &Path) -> Option<String> {
        IncludeFileResolver::new(self.0.clone()).resolve_path(path)
    }

    fn open_file(&self, name: &str) -> Result<File, protox::Error> {
        let path = self.0.join(name);
        if !path.is_file() {
            return Err(protox::Error::file_not_found(name));
        }
        let text = input::text(&path.to_string_lossy());
        let text =
            text.map_err(|error| protox::Error::new(std::io::Error::other(format!("{error:#}"))))?;
        File::from_source(name, &text)
    }
}
