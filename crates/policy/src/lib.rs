//! Istio security resources, compiled to indexed tables that give verdicts.
//!
//! [`Resources`] reads and checks YAML. [`Engine::compile`] keeps what applies to one
//! [`Workload`] and indexes it. The engine then judges connections and HTTP requests. It opens no
//! socket and reads no clock: the time and any fetched keys are passed in.
//!
//! ```
//! use culvert_policy::{Connection, Engine, Options, Resources, Scratch, Workload, input::File};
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
//! let engine = Engine::compile(&resources, &[], &workload)?;
//!
//! let connection = Connection::new("10.0.0.1".parse()?, "10.0.0.2:8080".parse()?)
//!     .with_principal("cluster.local/ns/shop/sa/web");
//! let verdict = engine.check_tcp(&connection, &mut Scratch::new());
//! assert_eq!(verdict.to_string(), "allowed by foo/from-shop rules[0] (policy.yaml:7)");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

pub mod cases;
pub mod entry;
pub mod input;
pub mod ztunnel;

mod compile;
mod connection;
mod engine;
mod explain;
mod facts;
mod index;
mod jwt;
mod linear;
mod ports;
mod request;
mod resource;
mod rule;
mod scratch;
mod signer;
mod tables;
mod verdict;

pub use compile::{Target, Workload};
pub use connection::Connection;
pub use engine::{Admission, Engine};
pub use explain::{Explanation, Miss, Unmet};
pub use input::{Diagnostic, Diagnostics, Severity};
pub use jwt::{KeySet, KeySetError, KeySource, KeyStore, RemoteKeys, TokenError};
pub use request::{BadRequest, PathNormalization};
pub use resource::{Options, Resources};
pub use scratch::Scratch;
pub use signer::Signer;
pub use verdict::{Decision, DryRun, Reason, RuleRef, Verdict};
