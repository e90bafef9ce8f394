//! What the two ends of a channel say, in the order in which they say it.

use std::ops::RangeInclusive;
use std::os::fd::OwnedFd;
use std::time::Duration;

use culvert_codec::{Wiped, codec};

/// The versions of a unit's state that this release reads and writes.
pub const VERSIONS: RangeInclusive<u32> = 1..=culvert_codec::VERSION;

/// For everything up to the first offer. No connection is paused meanwhile.
pub(crate) const PROOF_TIME: Duration = Duration::from_secs(3);

/// How long either end waits where no connection is paused.
pub(crate) const IDLE_TIME: Duration = Duration::from_secs(30);

/// The sender's first message. It and its answer are in the clear, and the same in every version.
pub(crate) struct Hello {
    pub(crate) oldest: u32,
    pub(crate) newest: u32,
    pub(crate) pod: Pod,
}

codec! { struct Hello { oldest, newest, pod } }

/// The workload that a channel is for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pod {
    /// Its uid in Kubernetes. Empty if the proxy serves one workload.
    pub uid: String,
    /// Its namespace.
    pub namespace: String,
    /// Its name.
    pub name: String,
    /// Its service account.
    pub service_account: String,
}

codec! { struct Pod { uid, namespace, name, service_account } }

/// The receiver's answer to [`Hello`], and again to the pod's network namespace.
pub(crate) enum Answer {
    Accepted { version: u32 },
    Refused { reason: String },
}

codec! { enum Answer { Accepted { version }, Refused { reason } } }

/// Something that moves whole or not at all.
pub struct Offered {
    /// All but its secrets.
    pub state: Wiped,
    /// Copies of its sockets.
    pub sockets: Vec<OwnedFd>,
}

/// An [`Offered`] on the wire. The sockets travel beside it.
pub(crate) struct Offer {
    pub(crate) state: Wiped,
    pub(crate) sockets: usize,
}

codec! { struct Offer { state, sockets } }

/// The messages that say no more than their names.
#[derive(PartialEq)]
pub(crate) enum Signal {
    Namespace,
    Running,
}

codec! { enum Signal { Namespace, Running } }
