//! Istio security resources, compiled to indexed tables that give verdicts.
//!
//! [`Resources`] parses and checks YAML. [`Engine::compile`] keeps what applies to one
//! [`Workload`] and indexes it. The engine then authorizes connections and HTTP requests. It
//! opens no file or socket and reads no clock: the time and any fetched keys are passed in.
//!
//! ```
//! use culvert_policy::{Connection, Engine, Options, Resources, Scratch, Workload};
//! use culvert_yaml::File;
//!
//! let file = File::new("policy.yaml", "
//! apiVersion: security.istio.io/v1
//! kind: AuthorizationPolicy
//! metadata: {name: from-shop, namespace: foo}
//! spec:
//!   rules:
//!   - from: [source: {namespaces: [shop]}]
//! ");
//! let resources = Resources::parse(&[file], &Options::default())?;
//! let workload = Workload { namespace: "foo".into(), ..Workload::default() };
//! let engine = Engine::compile(&resources, &[], &workload);
//!
//! let connection = Connection::new("10.0.0.1".parse()?, "10.0.0.2:8080".parse()?)
//!     .with_principal("cluster.local/ns/shop/sa/web");
//! let verdict = engine.check_tcp(&connection, &mut Scratch::new());
//! assert_eq!(verdict.to_string(), "allowed by foo/from-shop rules[0] (policy.yaml:7)");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

pub mod cases;
mod engine;
pub mod ext_authz;
mod index;
mod jwt;
mod normalize;
mod resource;

pub use culvert_proto::head::Head;
pub use engine::{
    Admission, Connection, CustomRefusal, Decision, DryRun, Engine, Explanation, Miss, Reason,
    RuleRef, Scratch, ServicePolicy, Traffic, Unmet, Verdict,
};
pub use jwt::{KeySet, KeySetError, KeySource, KeyStore, RemoteKeys, Signer, TokenError};
pub use normalize::readings::Reading;
pub use normalize::{BadRequest, PathNormalization};
pub use resource::{
    CachedFile, HAS_TARGETS, Metadata, NO_POLICIES_HELP, Options, OtherKind, Others, Resources,
    Strictness, Target, TrustedProxies, Workload, source, ztunnel,
};
