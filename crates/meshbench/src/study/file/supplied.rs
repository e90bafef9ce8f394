//! The programs, policies and requests that a study's author supplies.
//!
//! No file is opened here, since a report is also rebuilt where they are gone.

use std::collections::BTreeMap;
use std::path::{self, Path, PathBuf};

use serde_saphyr::Spanned;

use super::schema::{self, Kind, Variables};
use super::{Checked, Reader, error};
use crate::command_line::CommandLine;
use crate::http::host_and_port;
use crate::load::{APPLICATION_PORT, Mix};
use crate::place::Place;
use crate::plane::{Commands, Overrides, Plane, PolicyFiles, Proxy, principal};

impl Reader<'_> {
    pub(super) fn commands(&self, entry: &Spanned<schema::Variant>) -> Checked<Plane> {
        let variant = &entry.value;
        let command = (variant.command.as_ref())
            .ok_or_else(|| error(self.file, entry, "give the proxy's `command`"))?;
        let config = variant.config.as_ref().map(|config| {
            let message = "a command's `config` is the text of a file; start it with `config: |`";
            (config.value.as_str()).ok_or_else(|| error(self.file, config, message))
        });
        let ends = ["listen", "backend"];
        let server = self.command_line(command, &variant.env, config.transpose()?, &ends)?;
        let client = variant.client.as_ref().map(|Spanned { value: it, .. }| {
            self.command_line(&it.command, &it.env, it.config.as_deref(), &ends)
        });
        let client = client.transpose()?;
        Ok(Plane::Command(leak(Commands { client, server })))
    }

    pub(super) fn backend(&self) -> Checked<Option<&'static CommandLine>> {
        let line = (self.document.backend.as_ref()).map(|Spanned { value: it, .. }| {
            self.command_line(&it.command, &it.env, it.config.as_deref(), &["listen"])
        });
        Ok(line.transpose()?.map(leak))
    }

    /// `ends` are the addresses that it must be told.
    fn command_line(
        &self,
        command: &Spanned<String>,
        env: &Variables,
        config: Option<&str>,
        ends: &[&str],
    ) -> Checked<CommandLine> {
        let words = shlex::split(&command.value)
            .ok_or_else(|| error(self.file, command, "a quote in the command is not closed"))?;
        let Some((program, arguments)) = words.split_first() else {
            return Err(error(self.file, command, "the command is empty"));
        };
        let is_syntax = |word: &String| ["|", "&", "&&", "||", ";", ">", "<"].contains(&&**word);
        self.require(
            !program.contains('=') && !arguments.iter().any(is_syntax),
            command,
            "no shell runs the command; put variables in `env`, or write sh -c '…'",
        )?;
        let line = CommandLine {
            program: self.program(
                program
                    .strip_prefix("{dir}")
                    .map_or(program.clone(), |it| format!(".{it}")),
            ),
            arguments: arguments.to_vec(),
            env: self.variables(env)?,
            config: config.map(str::to_owned),
            dir: self.beside("."),
        };
        for end in ends {
            // In a namespace the port alone does not reach the other side.
            let may_be_port = *end == "listen" || self.document.place == Place::Loopback;
            let is_told = line.uses(end) || may_be_port && line.uses(&format!("{end}Port"));
            let message = format!("put {{{end}}} in the command, its `env` or its `config`");
            self.require(is_told, command, message)?;
        }
        self.require(
            line.uses("config") == config.is_some(),
            command,
            "give both `config` and {config}, which stands for its file, or neither",
        )?;
        Ok(line)
    }

    pub(super) fn url(&self, entry: &Spanned<schema::Variant>) -> Checked<Plane> {
        let url = (entry.value.url.as_ref())
            .ok_or_else(|| error(self.file, entry, "give the variant's `url`"))?;
        let text = url.value.trim();
        let is_whole = host_and_port(text).is_some();
        self.require(is_whole, url, "write it like https://shop.example/")?;
        self.require(
            !text.split('/').nth(2).unwrap_or_default().contains('@'),
            url,
            "the report would show this password; use the load's `headers`, with {env:NAME}",
        )?;
        let message = "a namespace has no route to a URL; use `place: loopback`";
        self.require(self.document.place == Place::Loopback, entry, message)?;
        Ok(Plane::Url(super::keep(text)))
    }

    pub(super) fn overrides(
        &self,
        variant: &schema::Variant,
        proxy: Proxy,
    ) -> Checked<&'static Overrides> {
        if let Some(config) = &variant.config {
            let message = "ztunnel has no configuration file; use `env`";
            self.require(proxy != Proxy::Ztunnel, config, message)?;
            let message = "give the keys to add to the proxy's configuration, as a mapping";
            self.require(config.value.is_object(), config, message)?;
            // The report and the proofs rest on these.
            for (key, instead) in [
                ("policies", "write the variant's `policy: {files: […]}`"),
                ("accessLog", "write the variant's `accessLog`"),
                (
                    "workload",
                    "give `namespace` and `labels` in the variant's `policy`",
                ),
                ("certDir", "remove it"),
                ("forwards", "remove it"),
                ("inbound", "remove it"),
            ] {
                let message = format!("meshbench sets `{key}` itself; {instead}");
                self.require(config.value.get(key).is_none(), config, message)?;
            }
        }
        Ok(leak(Overrides {
            program: (variant.program.as_ref()).map(|it| self.program(it.value.trim())),
            env: self.variables(&variant.env)?,
            config: variant.config.as_ref().map(|it| it.value.clone()),
        }))
    }

    pub(super) fn policy_files(
        &self,
        entry: &Spanned<schema::PolicyFiles>,
    ) -> Checked<&'static PolicyFiles> {
        let policy = &entry.value;
        let message = "policy files need `place: loopback`";
        self.require(self.document.place == Place::Loopback, entry, message)?;
        self.check_length(policy.files.value.len(), &policy.files)?;
        let principal = match &policy.principal {
            Some(given) => {
                let text = given.value.trim().trim_start_matches("spiffe://");
                let parts = Vec::from_iter(text.split('/'));
                let is_whole = matches!(parts[..], ["cluster.local", "ns", _, "sa", _]);
                self.require(
                    is_whole,
                    given,
                    "write it like cluster.local/ns/shop/sa/web",
                )?;
                text.to_owned()
            }
            None => principal("client"),
        };
        let port = policy.port.as_ref().map(|it| self.at_most(65535, it));
        Ok(leak(PolicyFiles {
            paths: policy
                .files
                .value
                .iter()
                .map(|it| self.beside(it))
                .collect(),
            namespace: policy.namespace.clone().unwrap_or("default".to_owned()),
            labels: policy.labels.clone(),
            port: port.transpose()?.map_or(APPLICATION_PORT, |it| it as u16),
            principal,
        }))
    }

    pub(super) fn mix(&self, entry: &Spanned<schema::Load>) -> Checked<Option<&'static Mix>> {
        let load = &entry.value;
        let files = [&load.targets, &load.data];
        if load.path.is_none() && load.headers.is_empty() && files == [&None; 2] {
            return Ok(None);
        }
        let message = "`path`, `headers`, `targets` and `data` are for a load of `kind: http`";
        self.require(load.kind == Kind::Http, entry, message)?;
        if let Some(path) = &load.path {
            self.require(path.value.starts_with('/'), path, "start the path with /")?;
            self.require(load.targets.is_none(), path, "give `path` or `targets`")?;
        }
        let mut headers = Vec::new();
        for (name, value) in &load.headers {
            let is_name = http::HeaderName::try_from(name).is_ok();
            self.require(is_name, value, format!("{name:?} is not a header's name"))?;
            let secrets = [
                "authorization",
                "proxy-authorization",
                "cookie",
                "x-api-key",
            ];
            self.require(
                !secrets.contains(&&*name.to_lowercase()) || value.value.contains("{env:"),
                value,
                "the report would show this secret; write {env:NAME}, and set that variable",
            )?;
            headers.push(format!("{name}: {}", value.value));
        }
        let [targets, data] = files.map(|file| file.as_ref().map(|it| self.beside(it)));
        Ok(Some(leak(Mix {
            path: load.path.as_ref().map(|it| it.value.clone()),
            headers,
            targets,
            data,
        })))
    }

    fn variables(&self, env: &Variables) -> Checked<BTreeMap<String, String>> {
        let variable = |(name, value): (&String, &Spanned<String>)| {
            let is_name = !name.is_empty() && !name.contains(['=', ' ', '\0']);
            self.require(is_name, value, format!("{name:?} is not a variable's name"))?;
            let message =
                "{env:NAME} works only in a load; have a script read the secret from a file";
            self.require(!value.value.contains("{env:"), value, message)?;
            Ok((name.clone(), value.value.clone()))
        };
        env.iter().map(variable).collect()
    }

    /// As in a shell, a name with no slash is looked for.
    fn program(&self, text: impl AsRef<str>) -> PathBuf {
        match text.as_ref() {
            path if path.contains('/') => self.beside(path),
            name => name.into(),
        }
    }

    /// Paths are relative to the study's file.
    fn beside(&self, path: &str) -> PathBuf {
        let joined = Path::new(&self.file.name).with_file_name(path);
        path::absolute(&joined).unwrap_or(joined)
    }
}

/// A process runs only one study, whose parts can so be copied like those of the studies in code.
fn leak<T>(part: T) -> &'static T {
    Box::leak(Box::new(part))
}
