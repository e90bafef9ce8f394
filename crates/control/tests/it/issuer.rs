//! The issuer against a scripted CA.

use std::sync::Arc;
use std::time::Duration;

use culvert_control::issuer::{CaSource, Issuer, IssuerHealth, Urgency};
use culvert_control::istiod::{Address, Endpoint, Roots};
use culvert_identity::{Credentials, SpiffeId, certificates};
use culvert_testkit::certs::{TestCa, id};
use culvert_testkit::istiod::{Answer, Istiod};
use tokio::sync::watch;

use crate::LOCAL;
use crate::istiod::{Background, endpoint};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);
/// Short enough to see renewals.
const BRIEF: Duration = Duration::from_secs(4);

type Subscription = watch::Receiver<Option<Arc<Credentials>>>;

struct Rig {
    issuer: Issuer,
    background: Background,
    istiod: Istiod,
    ca: Arc<TestCa>,
}

impl Rig {
    fn new(lifetime: Duration, impersonate: bool) -> Self {
        Self::with_endpoint(lifetime, impersonate, |_| {})
    }

    fn with_endpoint(
        lifetime: Duration,
        impersonate: bool,
        edit: impl FnOnce(&mut Endpoint),
    ) -> Self {
        let ca = Arc::default();
        let istiod = Istiod::start(&ca);
        let mut endpoint = endpoint(&istiod);
        edit(&mut endpoint);
        Self {
            issuer: Issuer::new(CaSource {
                endpoint,
                lifetime,
                impersonate,
            }),
            background: Background::new(),
            istiod,
            ca,
        }
    }

    fn subscribe(&self, identity: &SpiffeId, urgency: Urgency) -> Subscription {
        let _runtime = self.background.0.enter();
        self.issuer.subscribe(identity, urgency)
    }

    #[track_caller]
    fn next(&self, subscription: &mut Subscription) -> Arc<Credentials> {
        self.background.wait(subscription.changed()).unwrap();
        subscription.borrow_and_update().clone().unwrap()
    }

    #[track_caller]
    fn wait_for_problem(&self, cause: &str) {
        self.background.until(|| {
            let problem = self.issuer.certificates().remove(0).problem;
            problem.is_some_and(|problem| problem.contains(cause))
        });
    }
}

#[test]
fn pods_of_one_identity_share_a_certificate_until_the_last_goes() {
    let rig = Rig::new(DAY, true);
    let mut first = rig.subscribe(&id(LOCAL), Urgency::Prefetch);
    let credentials = rig.next(&mut first);
    assert_eq!(credentials.id(), &id(LOCAL));
    let second = rig.subscribe(&id(LOCAL), Urgency::Waiting);
    drop(first);
    assert!(Arc::ptr_eq(second.borrow().as_ref().unwrap(), &credentials));

    let record = rig.istiod.record();
    let [signing] = &record.signings[..] else {
        panic!("{record:?}")
    };
    assert_eq!(signing.impersonated, Some(id(LOCAL).to_string()));
    assert_eq!(signing.lifetime, DAY);
    assert_eq!(record.calls[0]["clusterid"], "east");
    let (issued, failed) = (1, 0);
    assert_eq!(rig.issuer.health(), IssuerHealth { issued, failed });

    drop(second);
    rig.background
        .until(|| rig.issuer.certificates().is_empty());
    let again = rig.next(&mut rig.subscribe(&id(LOCAL), Urgency::Waiting));
    assert_ne!(again.chain(), credentials.chain());
}

#[test]
fn a_sidecar_asks_in_its_own_name() {
    let rig = Rig::new(DAY, false);
    rig.next(&mut rig.subscribe(&id(LOCAL), Urgency::Waiting));
    assert_eq!(rig.istiod.record().signings[0].impersonated, None);
}

#[test]
fn a_bad_answer_is_named_and_never_used() {
    for (answer, cause) in [
        (Answer::Refuse, "Unauthenticated"),
        (Answer::OtherIdentity, "ns/other/sa/other instead"),
        (Answer::OtherKey, "the key does not belong"),
        (Answer::OtherRoot, "does not lead to the roots"),
        (Answer::Expired, "already expired"),
        (Answer::NoRoot, "no root"),
    ] {
        let rig = Rig::new(DAY, true);
        rig.istiod.answer_with(answer);
        let mut subscription = rig.subscribe(&id(LOCAL), Urgency::Waiting);
        rig.wait_for_problem(cause);
        assert!(subscription.borrow().is_none(), "{answer:?}");

        rig.istiod.answer_with(Answer::Sign);
        assert_eq!(rig.next(&mut subscription).id(), &id(LOCAL));
        assert_eq!(rig.issuer.certificates()[0].problem, None);
    }
}

#[test]
fn a_failed_renewal_keeps_the_certificate_and_recovers_with_a_new_token() {
    let rig = Rig::new(BRIEF, true);
    let mut subscription = rig.subscribe(&id(LOCAL), Urgency::Waiting);
    rig.next(&mut subscription);
    rig.istiod.answer_with(Answer::OtherIdentity);
    rig.wait_for_problem("instead");
    let kept = subscription.borrow_and_update().clone().unwrap();
    assert_eq!(kept.id(), &id(LOCAL));

    rig.istiod.stop();
    rig.wait_for_problem("TLS handshake failed");
    assert!(!subscription.has_changed().unwrap());

    rig.istiod.answer_with(Answer::Sign);
    rig.istiod.set_token("second-token");
    rig.istiod.resume();
    let renewed = rig.next(&mut subscription);
    assert!(renewed.validity().not_after > kept.validity().not_after);
}

#[test]
fn a_change_of_roots_renews_a_certificate_that_is_not_due() {
    let (rig, new) = (Rig::new(DAY, true), Arc::new(TestCa::new()));
    let root = |ca: &TestCa| certificates(ca.root_pem().as_bytes()).unwrap().remove(0);
    let mut subscription = rig.subscribe(&id(LOCAL), Urgency::Waiting);
    assert_eq!(rig.next(&mut subscription).roots(), [root(&rig.ca)]);

    rig.istiod.set_roots(&rig.ca, &[&rig.ca, &new]);
    let both = [root(&rig.ca), root(&new)];
    assert_eq!(rig.next(&mut subscription).roots(), both);
    rig.istiod.set_roots(&new, &[&new]);
    assert_eq!(rig.next(&mut subscription).roots(), [root(&new)]);
}

#[test]
fn eight_requests_go_at_once_and_a_waiting_connection_goes_next() {
    let rig = Rig::new(DAY, true);
    let account = |number: usize| id(&format!("cluster.local/ns/shop/sa/{number}"));
    rig.istiod.hold_signings(true);
    let prefetch = |number| rig.subscribe(&account(number), Urgency::Prefetch);
    let mut subscriptions = Vec::from_iter((0..8).map(prefetch));
    let asked = |count| {
        let record = rig
            .istiod
            .wait_for("requests", |it| it.signings.len() >= count);
        record.signings
    };
    asked(8);
    subscriptions.extend((8..20).map(prefetch));
    // The runtime starts its tasks in order, so all of those are in the queue after this.
    rig.background
        .wait(rig.background.0.spawn(async {}))
        .unwrap();
    rig.subscribe(&account(15), Urgency::Waiting);

    // A pod that goes gives up its request, and so frees one slot.
    subscriptions.remove(0);
    assert_eq!(asked(9)[8].identity, account(15));
    rig.istiod.hold_signings(false);
    for subscription in &mut subscriptions {
        rig.next(subscription);
    }
    assert_eq!(asked(20).len(), 20);
}

#[test]
fn a_failed_handshake_with_the_ca_names_its_likely_cause() {
    let fails = |cause, edit: &dyn Fn(&mut Endpoint)| {
        let rig = Rig::with_endpoint(DAY, true, edit);
        let subscription = rig.subscribe(&id(LOCAL), Urgency::Waiting);
        rig.wait_for_problem(cause);
        assert!(subscription.borrow().is_none());
    };
    let with_scheme = |scheme, address: &str| {
        Address::parse(&format!(
            "{scheme}://{}",
            address.rsplit('/').next().unwrap()
        ))
        .unwrap()
    };
    let (foreign, plain) = (TestCa::new(), Istiod::without_tls(&Arc::default()));
    let roots = foreign.root_pem();
    fails("not among our roots", &|it| {
        it.roots = Roots::Pem(roots.into())
    });
    fails("cut short", &|it| {
        it.roots = Roots::Pem(roots[..100].into())
    });
    fails("ALT_CA_HOSTNAME", &|it| {
        it.server_name = "other.test".try_into().ok()
    });
    fails("leave out http://", &|it| {
        it.address = with_scheme("http", &it.address.to_string())
    });
    fails("15012", &|it| {
        it.address = with_scheme("https", &plain.address())
    });
}
