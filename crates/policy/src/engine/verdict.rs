//! What the engine answers.

use std::fmt;

use http::StatusCode;
use serde::{Deserialize, Serialize};

use crate::ext_authz::Denial;
use crate::resource::rule::{Policy, Rule};
use crate::{BadRequest, KeySource, Reading, TokenError};

/// The outcome for a connection or request. `Display` gives the reason, for logs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Verdict<'e> {
    /// What settled it.
    pub reason: Reason<'e>,
    /// The first AUDIT rule that matched.
    pub audit: Option<RuleRef<'e>>,
    /// Present when a dry-run policy matched, or would have changed the decision by not matching.
    pub dry_run: Option<DryRun<'e>>,
    /// The reading that `reason` is about, for a request that Istio would admit.
    pub reading: Option<Reading>,
}

impl<'e> Verdict<'e> {
    /// What must happen to the traffic.
    pub fn decision(&self) -> Decision {
        match self.reason {
            Reason::Open | Reason::Allowed(_) => Decision::Allow,
            Reason::Denied(_)
            | Reason::Custom(..)
            | Reason::NotAllowed
            | Reason::MissingPolicy(_)
            | Reason::MtlsRequired(_)
            | Reason::MtlsDisabled(_)
            | Reason::ForeignTrustDomain(_)
            | Reason::Token(TokenError::Audience) => Decision::Deny,
            Reason::Token(_) | Reason::StaleKeys(..) => Decision::Unauthenticated,
            Reason::BadRequest(_) => Decision::BadRequest,
        }
    }

    /// Whether the traffic may reach the application.
    pub fn is_allowed(&self) -> bool {
        self.decision() == Decision::Allow
    }

    /// The rule that decided, if one did.
    pub fn rule(&self) -> Option<RuleRef<'e>> {
        match self.reason {
            Reason::Allowed(rule) | Reason::Denied(rule) | Reason::Custom(rule, _) => Some(rule),
            _ => None,
        }
    }

    /// The body of a refusal, in Istio's words. It tells the client nothing about the policies.
    pub fn client_message(&self) -> &'static str {
        match self.reason {
            Reason::Open | Reason::Allowed(_) => "",
            Reason::Token(error) | Reason::StaleKeys(error, _) => error.client_message(),
            Reason::BadRequest(_) => "Bad Request",
            _ => "RBAC: access denied",
        }
    }

    /// The verdict on a request that must also pass under `reading`, where it gets `other`.
    pub(crate) fn and(mut self, mut other: Self, reading: Reading) -> Self {
        if reading == Reading::DecodedPath {
            if other.reason == Reason::NotAllowed {
                other.reason = Reason::Open;
            }
            let is_deny_rule = |it: &DryRun<'_>| it.decision == Decision::Deny && it.rule.is_some();
            other.dry_run = other.dry_run.filter(is_deny_rule);
        }
        self.audit = self.audit.or(other.audit);
        self.dry_run = match (self.passes_dry_run(), other.passes_dry_run()) {
            (true, true) => self.dry_run.or(other.dry_run),
            (true, false) => other.dry_run,
            (false, _) => self.dry_run,
        };
        if self.is_allowed() && !other.is_allowed() {
            (self.reason, self.reading) = (other.reason, Some(reading));
        }
        self
    }

    fn passes_dry_run(&self) -> bool {
        self.dry_run.map_or(self.decision(), |it| it.decision) == Decision::Allow
    }
}

impl<'e> From<Reason<'e>> for Verdict<'e> {
    fn from(reason: Reason<'e>) -> Self {
        Self {
            reason,
            audit: None,
            dry_run: None,
            reading: None,
        }
    }
}

impl fmt::Display for Verdict<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.reason {
            Reason::Open => f.write_str("no DENY rule matched, and no ALLOW policy applies"),
            Reason::Allowed(rule) => write!(f, "allowed by {rule}"),
            Reason::Custom(rule, refusal) => {
                let provider = rule.provider().unwrap_or_default();
                write!(f, "denied by {rule}, which needs an external authorizer: ")?;
                match refusal {
                    CustomRefusal::Unasked => write!(f, "{provider:?} has not been asked"),
                    CustomRefusal::Denied(it) => {
                        write!(f, "{provider:?} denied it with {}", it.status.as_u16())
                    }
                    CustomRefusal::Failed(why) => write!(f, "{provider:?} failed: {why}"),
                    CustomRefusal::NoProvider(why) => f.write_str(why),
                    CustomRefusal::NotHttp => write!(
                        f,
                        "{provider:?} is asked only about inspected HTTP requests"
                    ),
                }
            }
            Reason::Denied(rule) => write!(f, "denied by {rule}"),
            Reason::NotAllowed => f.write_str("no ALLOW rule matched"),
            Reason::MissingPolicy(name) => {
                write!(f, "the workload's policy {name} has not been received")
            }
            Reason::MtlsRequired(source) => {
                write!(f, "mTLS is required by PeerAuthentication {source}")
            }
            Reason::MtlsDisabled(source) => {
                write!(f, "mTLS is disabled by PeerAuthentication {source}")
            }
            Reason::ForeignTrustDomain(domain) => {
                write!(f, "the peer is outside the trust domain {domain}")
            }
            Reason::Token(error) | Reason::StaleKeys(error, _) => error.fmt(f),
            Reason::BadRequest(error) => error.fmt(f),
        }?;
        f.write_str(match self.reading {
            None => "",
            Some(Reading::Path) => ", for the path with slashes merged or without `;` parameters",
            Some(Reading::DecodedPath) => ", for the path with %2F decoded",
            Some(Reading::OwnAddress) => {
                ", for the caller's own address: its x-forwarded-for counts only if it is a trusted proxy"
            }
        })
    }
}

/// What settled a [`Verdict`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason<'e> {
    /// No DENY rule matched, and there is no ALLOW policy.
    Open,
    /// This ALLOW rule matched, and no DENY rule did.
    Allowed(RuleRef<'e>),
    /// This DENY rule matched.
    Denied(RuleRef<'e>),
    /// This CUSTOM rule matched, and its provider has not allowed the traffic.
    Custom(RuleRef<'e>, CustomRefusal<'e>),
    /// There are ALLOW policies, and none of their rules matched.
    NotAllowed,
    /// The workload names this policy, which is absent.
    MissingPolicy(&'e str),
    /// The connection is not mesh mTLS, and this PeerAuthentication is STRICT.
    MtlsRequired(&'e str),
    /// The connection is mesh mTLS, and this PeerAuthentication says DISABLE.
    MtlsDisabled(&'e str),
    /// The peer's identity is not in this trust domain.
    ForeignTrustDomain(&'e str),
    /// A token was refused.
    Token(TokenError),
    /// No key verified a token, but this source may have newer ones than were last fetched.
    StaleKeys(TokenError, &'e KeySource),
    /// The request cannot be authorized safely.
    BadRequest(BadRequest),
}

/// Why traffic that a CUSTOM rule matches may not go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CustomRefusal<'e> {
    /// The provider has yet to be asked. Check the request again with its answer.
    Unasked,
    /// The provider has this response for the caller.
    Denied(&'e Denial),
    /// Asking it failed in this way.
    Failed(&'e str),
    /// There is no provider to ask, for this reason.
    NoProvider(&'e str),
    /// There is no request to ask about.
    NotHttp,
}

/// What must happen to a connection or request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Decision {
    /// It reaches the application.
    Allow,
    /// 403, or the connection is closed.
    Deny,
    /// 401.
    Unauthenticated,
    /// 400.
    BadRequest,
}

impl Decision {
    /// Every decision.
    pub const ALL: [Self; 4] = [
        Self::Allow,
        Self::Deny,
        Self::Unauthenticated,
        Self::BadRequest,
    ];

    /// The name used in files, logs and metrics.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Allow => "allow",
            Self::Deny => "deny",
            Self::Unauthenticated => "unauthenticated",
            Self::BadRequest => "bad_request",
        }
    }

    /// The status of the refusal, or 200.
    pub fn status(self) -> StatusCode {
        match self {
            Self::Allow => StatusCode::OK,
            Self::Deny => StatusCode::FORBIDDEN,
            Self::Unauthenticated => StatusCode::UNAUTHORIZED,
            Self::BadRequest => StatusCode::BAD_REQUEST,
        }
    }
}

impl fmt::Display for Decision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// What would be decided if the dry-run policies were enforced beside the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DryRun<'e> {
    /// Allow or deny.
    pub decision: Decision,
    /// The dry-run rule that matched, or `None` if no dry-run ALLOW rule did.
    pub rule: Option<RuleRef<'e>>,
}

impl fmt::Display for DryRun<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.rule {
            Some(rule) => write!(f, "{rule} would {}", self.decision),
            None => write!(
                f,
                "no dry-run ALLOW rule matched, which would {}",
                self.decision
            ),
        }
    }
}

/// A rule of a policy. `Display` gives `namespace/name rules[INDEX] (FILE:LINE)`.
#[derive(Clone, Copy)]
pub struct RuleRef<'e> {
    policy: &'e Policy,
    index: u32,
}

impl<'e> RuleRef<'e> {
    pub(crate) fn new(policy: &'e Policy, index: u32) -> Self {
        Self { policy, index }
    }

    /// The policy's namespace.
    pub fn namespace(&self) -> &'e str {
        &self.policy.namespace
    }

    /// The policy's name.
    pub fn name(&self) -> &'e str {
        &self.policy.name
    }

    /// The provider of a CUSTOM policy.
    pub fn provider(&self) -> Option<&'e str> {
        self.policy.provider.as_deref()
    }

    /// The rule's place in the policy, from 0.
    pub fn index(&self) -> usize {
        self.index as usize
    }

    /// The file and line of the rule, unless the policy came in ztunnel's form.
    pub fn location(&self) -> Option<(&'e str, u32)> {
        Some((self.policy.file.as_deref()?, self.rule().line))
    }

    pub(crate) fn rule(&self) -> &'e Rule {
        &self.policy.rules[self.index()]
    }
}

impl PartialEq for RuleRef<'_> {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.policy, other.policy) && self.index == other.index
    }
}

impl Eq for RuleRef<'_> {}

impl fmt::Display for RuleRef<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}/{} rules[{}]",
            self.namespace(),
            self.name(),
            self.index
        )?;
        match self.location() {
            Some((file, line)) => write!(f, " ({file}:{line})"),
            None => Ok(()),
        }
    }
}

impl fmt::Debug for RuleRef<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
