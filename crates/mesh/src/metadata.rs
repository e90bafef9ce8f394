//! What telemetry says about a workload, and the `baggage` header that carries it.

use std::hash::{BuildHasher, Hash, Hasher, RandomState};
use std::sync::{Arc, LazyLock};

use culvert_codec::{Codec, DecodeError, Reader, Writer};
use culvert_identity::SpiffeId;

/// The W3C limit on a `baggage` header. Anything past it is not read.
const MAX_BAGGAGE: usize = 8192;
/// The longest name that Kubernetes allows.
const MAX_VALUE: usize = 253;

/// The parts of a [`WorkloadMetadata`]. An empty one is unknown.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct MetadataFields<'a> {
    /// The cluster's id.
    pub cluster: &'a str,
    /// The Kubernetes namespace.
    pub namespace: &'a str,
    /// The name of the Deployment, Job or bare Pod.
    pub workload: &'a str,
    /// Istio's canonical service name.
    pub app: &'a str,
    /// Istio's canonical revision.
    pub version: &'a str,
    /// The cloud region.
    pub region: &'a str,
    /// The availability zone.
    pub zone: &'a str,
}

/// One side's metric labels. Cloning and hashing take constant time, as both happen per connection.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct WorkloadMetadata(Arc<Packed>);

#[derive(Debug, PartialEq, Eq)]
struct Packed {
    hash: u64,
    text: String,
    ends: [usize; 7],
}

impl WorkloadMetadata {
    /// Copies `fields`.
    pub fn new(fields: MetadataFields<'_>) -> Self {
        static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        let MetadataFields {
            cluster,
            namespace,
            workload,
            app,
            version,
            region,
            zone,
        } = fields;
        // Both print as "unknown", and two keys must never print as one series.
        let parts = [cluster, namespace, workload, app, version, region, zone]
            .map(|part| if part == "unknown" { "" } else { part });
        let mut text = String::with_capacity(parts.iter().map(|part| part.len()).sum());
        let ends = parts.map(|part| {
            text.push_str(part);
            text.len()
        });
        Self(Arc::new(Packed {
            hash: HASHER.hash_one(parts),
            text,
            ends,
        }))
    }

    /// Reads what a peer says about itself. Odd or oversized values are left out, and the namespace
    /// is taken from the identity that the peer has proved.
    pub fn from_baggage(header: &[u8], identity: &SpiffeId) -> Self {
        let mut fields = MetadataFields {
            namespace: identity.namespace(),
            ..MetadataFields::default()
        };
        let header = if header.len() <= MAX_BAGGAGE {
            header
        } else {
            b""
        };
        for member in header.split(|&byte| byte == b',') {
            let Some((key, value)) = str::from_utf8(member).ok().and_then(|m| m.split_once('='))
            else {
                continue;
            };
            let value = value.split(';').next().unwrap_or_default().trim();
            let slot = match key.trim() {
                "k8s.cluster.name" => &mut fields.cluster,
                "k8s.deployment.name" | "k8s.cronjob.name" | "k8s.pod.name" | "k8s.job.name" => {
                    &mut fields.workload
                }
                "service.name" => &mut fields.app,
                "service.version" => &mut fields.version,
                "cloud.region" => &mut fields.region,
                "cloud.availability_zone" => &mut fields.zone,
                _ => continue,
            };
            if is_plain(value) {
                *slot = value;
            }
        }
        Self::new(fields)
    }

    /// The `baggage` header of a workload of this `kind` (`deployment`, `cronjob`, `pod` or `job`).
    pub fn baggage(&self, kind: &str) -> String {
        let fields = self.fields();
        let kind = ["cronjob", "pod", "job"]
            .into_iter()
            .find(|known| known.eq_ignore_ascii_case(kind));
        let workload_key = format!("k8s.{}.name", kind.unwrap_or("deployment"));
        let members = [
            ("k8s.cluster.name", fields.cluster),
            ("k8s.namespace.name", fields.namespace),
            (&workload_key, fields.workload),
            ("service.name", fields.app),
            ("service.version", fields.version),
            ("cloud.region", fields.region),
            ("cloud.availability_zone", fields.zone),
        ];
        let members = members.iter().filter(|(_, value)| is_plain(value));
        members
            .map(|(key, value)| format!("{key}={value}"))
            .collect::<Vec<_>>()
            .join(",")
    }

    /// The parts.
    pub fn fields(&self) -> MetadataFields<'_> {
        let mut start = 0;
        let [cluster, namespace, workload, app, version, region, zone] = self
            .0
            .ends
            .map(|end| &self.0.text[std::mem::replace(&mut start, end)..end]);
        MetadataFields {
            cluster,
            namespace,
            workload,
            app,
            version,
            region,
            zone,
        }
    }
}

impl Hash for WorkloadMetadata {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.0.hash);
    }
}

/// Whether `value` can stand in a header's list with no escaping.
pub(crate) fn is_plain(value: &str) -> bool {
    (1..=MAX_VALUE).contains(&value.len())
        && value
            .bytes()
            .all(|byte| byte.is_ascii_graphic() && !b"\",;\\".contains(&byte))
}

impl Codec for WorkloadMetadata {
    fn encode(&self, out: &mut Writer) {
        let MetadataFields {
            cluster,
            namespace,
            workload,
            app,
            version,
            region,
            zone,
        } = self.fields();
        for text in [cluster, namespace, workload, app, version, region, zone] {
            out.put_with_length(text.as_bytes());
        }
    }

    fn decode(input: &mut Reader<'_>) -> Result<Self, DecodeError> {
        let mut text = || {
            str::from_utf8(input.take_with_length()?).map_err(|_| DecodeError::invalid::<Self>())
        };
        Ok(Self::new(MetadataFields {
            cluster: text()?,
            namespace: text()?,
            workload: text()?,
            app: text()?,
            version: text()?,
            region: text()?,
            zone: text()?,
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shop() -> SpiffeId {
        SpiffeId::new("cluster.local", "shop", "web").unwrap()
    }

    #[test]
    fn baggage_round_trips_without_empty_members() {
        let metadata = WorkloadMetadata::new(MetadataFields {
            cluster: "Kubernetes",
            namespace: "shop",
            workload: "web-v1",
            version: "v1",
            zone: "b",
            ..MetadataFields::default()
        });
        let header = metadata.baggage("job");
        assert_eq!(
            header,
            "k8s.cluster.name=Kubernetes,k8s.namespace.name=shop,k8s.job.name=web-v1,\
             service.version=v1,cloud.availability_zone=b"
        );
        assert_eq!(
            WorkloadMetadata::from_baggage(header.as_bytes(), &shop()),
            metadata
        );
    }

    #[test]
    fn a_peer_cannot_claim_a_namespace_or_send_odd_text() {
        let mut header =
            b"k8s.namespace.name=kube-system, service.name = web;p=1,x,=,\xff=\xfe,".to_vec();
        header.extend(format!("service.version=a\nb,cloud.region={}", "r".repeat(254)).bytes());
        let wanted = MetadataFields {
            namespace: "shop",
            app: "web",
            ..MetadataFields::default()
        };
        assert_eq!(
            WorkloadMetadata::from_baggage(&header, &shop()).fields(),
            wanted
        );

        header.resize(MAX_BAGGAGE + 1, b',');
        assert_eq!(
            WorkloadMetadata::from_baggage(&header, &shop())
                .fields()
                .app,
            ""
        );
    }

    #[test]
    fn metadata_is_equal_exactly_when_its_labels_are() {
        let metadata = |app, version| {
            WorkloadMetadata::new(MetadataFields {
                app,
                version,
                ..MetadataFields::default()
            })
        };
        assert_ne!(metadata("ab", "c"), metadata("a", "bc"));
        assert_eq!(metadata("unknown", "c"), metadata("", "c"));
    }
}
