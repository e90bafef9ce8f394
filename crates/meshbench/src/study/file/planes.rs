//! A variant's keys, turned into its data plane.

use serde_saphyr::Spanned;

use super::schema::{self, Proxies};
use super::{Checked, Reader};
use crate::plane::{Egress, Pair, Plane, Policy, Proxy, Rule, Tunnel, Waypoint};

impl Reader<'_> {
    pub(super) fn plane(&self, entry: &Spanned<schema::Variant>) -> Checked<Plane> {
        self.check_supplied_keys(entry)?;
        let variant = &entry.value;
        let has_options =
            variant.proxies.is_some() || variant.mtls.or(variant.access_log).is_some();
        if variant.waypoint {
            let is_alone = !has_options && variant.metrics.is_none() && variant.egress.is_none();
            self.require(
                is_alone,
                entry,
                "`waypoint` cannot be combined with other options",
            )?;
            let proxy = match variant.plane {
                schema::Plane::Culvert => Proxy::Culvert,
                plane => {
                    let message = "only `culvert` and `envoy-http` have `waypoint`";
                    self.require(matches!(plane, schema::Plane::EnvoyHttp), entry, message)?;
                    Proxy::EnvoyHttp
                }
            };
            return Ok(Plane::Waypoint(Waypoint {
                proxy,
                admits_client: true,
            }));
        }
        self.require(
            variant.metrics.is_none()
                || matches!(
                    variant.plane,
                    schema::Plane::EnvoyHttp | schema::Plane::EnvoyTcp
                ) && variant.egress.is_none(),
            entry,
            "only Envoy sidecars have `metrics`; the other proxies always count",
        )?;
        let bare = |plane| {
            let message = "this plane has no `proxies`, `mtls`, `accessLog` or `egress`";
            self.require(!has_options && variant.egress.is_none(), entry, message)
                .map(|()| plane)
        };
        let proxied = |proxy| {
            if let Some(mode) = variant.egress {
                let can = matches!(proxy, Proxy::Culvert | Proxy::EnvoyTcp);
                self.require(can, entry, "only `culvert` and `envoy-tcp` have `egress`")?;
                let message = "`egress` cannot be combined with `proxies`, `mtls` or `accessLog`";
                self.require(!has_options, entry, message)?;
                return Ok(Plane::Egress(Egress {
                    proxy,
                    mode,
                    admits_client: true,
                }));
            }
            let client = (variant.proxies != Some(Proxies::Server)).then_some(proxy);
            let mtls = variant.mtls.unwrap_or(client.is_some());
            self.require(
                client.is_some() || !mtls,
                entry,
                "mutual TLS needs both proxies",
            )?;
            Ok(Plane::Proxies(Pair {
                client,
                server: proxy,
                node_proxy: false,
                // A caller in plaintext has no identity.
                policy: Policy::of(
                    1,
                    if mtls {
                        Rule::Principal
                    } else {
                        Rule::SourceIp
                    },
                ),
                policy_files: (variant.policy.as_ref().map(|it| self.policy_files(it)))
                    .transpose()?,
                overrides: self.overrides(variant, proxy)?,
                mtls,
                access_log: variant.access_log.unwrap_or(false),
                metrics: variant.metrics.unwrap_or(true),
                http_metrics: false,
                max_buffered_mib: None,
            }))
        };
        let plane = match variant.plane {
            schema::Plane::None => bare(Plane::None),
            schema::Plane::WireguardGo => bare(Plane::Tunnel(Tunnel::WireguardGo)),
            schema::Plane::Wireguard => bare(Plane::Tunnel(Tunnel::Wireguard)),
            schema::Plane::Ipsec => bare(Plane::Tunnel(Tunnel::Ipsec)),
            schema::Plane::Cni => bare(Plane::Tunnel(Tunnel::Cni)),
            schema::Plane::IstioSidecar => proxied(Proxy::IstioSidecar),
            schema::Plane::Linkerd => proxied(Proxy::Linkerd),
            schema::Plane::Command => bare(self.commands(entry)?),
            schema::Plane::Url => bare(self.url(entry)?),
            schema::Plane::Relay => bare(Plane::Relay),
            schema::Plane::Culvert => proxied(Proxy::Culvert),
            schema::Plane::Ztunnel => proxied(Proxy::Ztunnel),
            schema::Plane::EnvoyHttp => proxied(Proxy::EnvoyHttp),
            schema::Plane::EnvoyTcp => proxied(Proxy::EnvoyTcp),
        }?;
        let needs_no_capture = matches!(
            plane,
            Plane::None
                | Plane::Command(_)
                | Plane::Url(_)
                | Plane::Proxies(Pair {
                    server: Proxy::Culvert,
                    mtls: true,
                    ..
                })
        );
        self.require(
            needs_no_capture || !self.is_on_loopback(),
            entry,
            "this variant needs `place: namespaces`; loopback has `none`, `command`, `url`, and `culvert` with mutual TLS",
        )?;
        Ok(plane)
    }

    /// Refuses the keys for a user's own programs on a plane that would ignore them.
    fn check_supplied_keys(&self, entry: &Spanned<schema::Variant>) -> Checked<()> {
        use schema::Plane::{Command, Culvert, EnvoyHttp, EnvoyTcp, Url, Ztunnel};
        let it = &entry.value;
        let is_pair = matches!(it.plane, Culvert | Ztunnel | EnvoyHttp | EnvoyTcp)
            && it.egress.is_none()
            && !it.waypoint;
        let [is_command, is_url, is_culvert] =
            [Command, Url, Culvert].map(|plane| plane == it.plane);
        let pairs = "`culvert`, `ztunnel` and Envoy's planes, without `egress` or `waypoint`";
        let either = &*format!("`command`, and {pairs}");
        for (key, is_given, is_taken, planes) in [
            ("program", it.program.is_some(), is_pair, pairs),
            ("env", !it.env.is_empty(), is_pair || is_command, either),
            ("config", it.config.is_some(), is_pair || is_command, either),
            (
                "command",
                it.command.is_some(),
                is_command,
                "`plane: command`",
            ),
            (
                "client",
                it.client.is_some(),
                is_command,
                "`plane: command`",
            ),
            ("url", it.url.is_some(), is_url, "`plane: url`"),
            (
                "policy",
                it.policy.is_some(),
                is_pair && is_culvert,
                "`plane: culvert`",
            ),
        ] {
            self.require(
                !is_given || is_taken,
                entry,
                format!("`{key}` is for {planes}"),
            )?;
        }
        Ok(())
    }
}
