//! `culvert policy generate`: the policies of Istio's `generate_policies`, from its configuration.

use std::fs::OpenOptions;
use std::io::{self, Write};
use std::net::Ipv4Addr;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, bail, ensure};
use culvert_policy::Signer;
use serde::Deserialize;
use serde_json::{Value as Json, json};

use super::mesh_args::namespace;
use super::stdio::{note, print, read_file};

const NAMESPACE: &str = "twopods-istio";
/// Stops a slip of the finger from filling a disk. It is several times what a proxy will read.
const MAX_VALUES: u64 = 10_000_000;

#[derive(clap::Args)]
#[command(after_help = EXAMPLE)]
pub(super) struct Args {
    /// The JSON configuration of Istio's generate_policies; - is standard input
    #[arg(long, alias = "configFile", value_name = "FILE")]
    config: PathBuf,
    /// Where to write the token, if there are RequestAuthentications. The file is replaced
    #[arg(long, value_name = "FILE", default_value = "token.txt")]
    token_file: PathBuf,
}

const EXAMPLE: &str = r#"Example:
  echo '{"authZ": {"numPolicies": 1, "numPaths": 1000}}' | culvert policy generate --config - > paths.yaml"#;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Config {
    #[serde(default)]
    namespace: String,
    #[serde(default)]
    auth_z: Authorization,
    #[serde(default)]
    peer_auth_n: Peer,
    #[serde(default)]
    request_auth_n: Request,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct Authorization {
    action: String,
    dry_run: bool,
    num_policies: u32,
    num_namespaces: u32,
    num_paths: u32,
    num_principals: u32,
    num_request_principals: u32,
    #[serde(rename = "numSourceIP")]
    num_source_ip: u32,
    num_values: u32,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct Peer {
    mtls_mode: String,
    num_policies: u32,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct Request {
    invalid_token: bool,
    num_jwks: u32,
    num_policies: u32,
    token_issuer: String,
}

const KEYS: [&str; 17] = [
    "namespace",
    "authZ",
    "peerAuthN",
    "requestAuthN",
    "action",
    "dryRun",
    "numPolicies",
    "numNamespaces",
    "numPaths",
    "numPrincipals",
    "numRequestPrincipals",
    "numSourceIP",
    "numValues",
    "mtlsMode",
    "invalidToken",
    "numJwks",
    "tokenIssuer",
];

pub(super) fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let file = read_file(&args.config)?;
    let config = Config::new(file.parse_yaml()?).with_context(|| file.name.clone())?;
    let mut jwks = String::new();
    if config.request_auth_n.num_policies > 0 {
        // One key serves every resource, so that the one token is good for all of them.
        let signer = Signer::generate().context("cannot generate a key")?;
        write_token(&config.request_auth_n, &signer, &args.token_file)?;
        jwks = signer.jwks();
    }
    print(|out| config.write(out, &jwks))?;
    Ok(ExitCode::SUCCESS)
}

fn write_token(request: &Request, signer: &Signer, path: &Path) -> anyhow::Result<()> {
    let last = format!("issuer-{}", request.num_jwks);
    let claims = json!({"iss": or(&request.token_issuer, &last), "sub": "subject"});
    let token = match request.invalid_token {
        true => Signer::generate().and_then(|stranger| stranger.sign(&claims)),
        false => signer.sign(&claims),
    };
    let line = format!(
        r#""Authorization":"Bearer {}""#,
        token.context("cannot sign the token")?
    );
    let file = OpenOptions::new()
        .write(true)
        .create(true)
        .truncate(true)
        .mode(0o600)
        .open(path);
    file.and_then(|mut file| file.write_all(line.as_bytes()))
        .with_context(|| {
            format!(
                "cannot write {}; choose another place with --token-file",
                path.display()
            )
        })?;
    note(format_args!("wrote the token to {}", path.display()));
    Ok(())
}

impl Config {
    fn new(written: Json) -> anyhow::Result<Self> {
        ensure!(
            written.is_object(),
            "the configuration must be a JSON object"
        );
        let written = respell_keys(written);
        check_counts(&written)?;
        let config: Self = serde_json::from_value(written)?;
        let (authz, peer, request) = (&config.auth_z, &config.peer_auth_n, &config.request_auth_n);
        ensure!(
            ["", "ALLOW", "DENY"].contains(&&*authz.action),
            "authZ.action must be ALLOW or DENY"
        );
        ensure!(
            ["", "STRICT", "PERMISSIVE", "DISABLE"].contains(&&*peer.mtls_mode),
            "peerAuthN.mtlsMode must be STRICT, PERMISSIVE or DISABLE"
        );
        namespace(or(&config.namespace, NAMESPACE)).map_err(anyhow::Error::msg)?;
        let values = [authz.num_paths, authz.num_values]
            .into_iter()
            .chain(authz.sources())
            .map(u64::from)
            .sum();
        if authz.num_policies > 0 && values == 0 && authz.action != "ALLOW" {
            bail!("a DENY policy needs a rule; set a count such as authZ.numPaths");
        }
        let sizes = [
            (authz.num_policies, values),
            (peer.num_policies, 0),
            (request.num_policies, request.num_jwks.into()),
        ];
        match sizes
            .iter()
            .map(|&(policies, each)| u128::from(policies) * (u128::from(each) + 1))
            .sum()
        {
            0 => bail!(
                "there is nothing to generate; set numPolicies under authZ, peerAuthN or requestAuthN"
            ),
            total if total > u128::from(MAX_VALUES) => {
                bail!("that is more than {MAX_VALUES} values; lower the counts")
            }
            _ => Ok(config),
        }
    }

    fn write(&self, out: &mut dyn Write, jwks: &str) -> io::Result<()> {
        let (authz, request) = (&self.auth_z, &self.request_auth_n);
        self.write_kind(out, "AuthorizationPolicy", authz.num_policies, |out| {
            authz.write(out, request.num_jwks)
        })?;
        self.write_kind(
            out,
            "PeerAuthentication",
            self.peer_auth_n.num_policies,
            |out| {
                writeln!(
                    out,
                    "spec:\n  mtls:\n    mode: {}",
                    or(&self.peer_auth_n.mtls_mode, "STRICT")
                )
            },
        )?;
        self.write_kind(out, "RequestAuthentication", request.num_policies, |out| {
            writeln!(
                out,
                "spec:{}",
                if request.num_jwks == 0 {
                    " {}"
                } else {
                    "\n  jwtRules:"
                }
            )?;
            (1..=request.num_jwks)
                .try_for_each(|i| writeln!(out, "  - issuer: issuer-{i}\n    jwks: '{jwks}'"))
        })
    }

    fn write_kind(
        &self,
        out: &mut dyn Write,
        kind: &str,
        count: u32,
        rest: impl Fn(&mut dyn Write) -> io::Result<()>,
    ) -> io::Result<()> {
        for number in 1..=count {
            writeln!(
                out,
                "apiVersion: security.istio.io/v1\nkind: {kind}\nmetadata:"
            )?;
            writeln!(out, "  name: test-{}-{number}", kind.to_lowercase())?;
            writeln!(out, "  namespace: \"{}\"", or(&self.namespace, NAMESPACE))?;
            rest(out)?;
            writeln!(out, "---")?;
        }
        Ok(())
    }
}

impl Authorization {
    fn sources(&self) -> [u32; 4] {
        [
            self.num_source_ip,
            self.num_namespaces,
            self.num_principals,
            self.num_request_principals,
        ]
    }

    fn write(&self, out: &mut dyn Write, last_issuer: u32) -> io::Result<()> {
        if self.dry_run {
            writeln!(out, "  annotations:\n    istio.io/dry-run: \"true\"")?;
        }
        writeln!(out, "spec:\n  action: {}", or(&self.action, "DENY"))?;
        let has_sources = self.sources() != [0; 4];
        if has_sources || self.num_paths > 0 || self.num_values > 0 {
            writeln!(out, "  rules:")?;
        }
        if has_sources {
            writeln!(out, "  - from:")?;
        }
        let source = |field| format!("    - source:\n        {field}:");
        list(out, &source("ipBlocks"), self.num_source_ip, |i| {
            Ipv4Addr::from_bits(i).to_string()
        })?;
        list(out, &source("namespaces"), self.num_namespaces, |i| {
            format!("invalid-namespace-{i}")
        })?;
        list(out, &source("principals"), self.num_principals, |i| {
            format!("cluster.local/ns/twopods-istio/sa/Invalid-{i}")
        })?;
        list(
            out,
            &source("requestPrincipals"),
            self.num_request_principals,
            |i| match i + 1 == self.num_request_principals {
                true => format!("issuer-{last_issuer}/subject"),
                false => "invalid-issuer/subject".into(),
            },
        )?;
        list(
            out,
            "  - to:\n    - operation:\n        paths:",
            self.num_paths,
            |i| format!("/invalid-path-{i}"),
        )?;
        list(
            out,
            "  - when:\n    - key: request.headers[x-token]\n      values:",
            self.num_values,
            |i| {
                if i + 1 == self.num_values && self.action == "ALLOW" {
                    "admin"
                } else {
                    "guest"
                }
                .into()
            },
        )
    }
}

fn list(
    out: &mut dyn Write,
    heading: &str,
    count: u32,
    value: impl Fn(u32) -> String,
) -> io::Result<()> {
    if count > 0 {
        writeln!(out, "{heading}")?;
    }
    (0..count).try_for_each(|i| writeln!(out, "        - {}", value(i)))
}

/// Go matches keys in any case, and takes null for an absent value. Istio's own samples rely on the first.
fn respell_keys(value: Json) -> Json {
    let Json::Object(members) = value else {
        return value;
    };
    let respell = |key: String| {
        KEYS.iter()
            .find(|known| known.eq_ignore_ascii_case(&key))
            .map_or(key, |known| (*known).into())
    };
    members
        .into_iter()
        .filter(|(_, value)| !value.is_null())
        .map(|(key, value)| (respell(key), respell_keys(value)))
        .collect()
}

/// Serde's own error would not say which count is wrong.
fn check_counts(value: &Json) -> anyhow::Result<()> {
    for (key, member) in value.as_object().into_iter().flatten() {
        ensure!(
            !key.starts_with("num") || u32::deserialize(member).is_ok(),
            "{key:?} must be a whole number up to {MAX_VALUES}, but is {member}"
        );
        check_counts(member)?;
    }
    Ok(())
}

fn or<'a>(text: &'a str, default: &'a str) -> &'a str {
    if text.is_empty() { default } else { text }
}
