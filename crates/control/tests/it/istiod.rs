//! What the tests of the xDS client and of the issuer share.

use std::time::Duration;

use culvert_control::istiod::{Address, Endpoint, Roots, Token};
use culvert_testkit::istiod::Istiod;
use http::{HeaderMap, HeaderName, HeaderValue};
use tokio::runtime::{Builder, Runtime};

pub(crate) fn endpoint(istiod: &Istiod) -> Endpoint {
    let cluster = (
        HeaderName::from_static("clusterid"),
        HeaderValue::from_static("east"),
    );
    Endpoint {
        address: Address::parse(&istiod.address()).unwrap(),
        server_name: None,
        roots: Roots::File(istiod.root_file()),
        token: Some(Token::File(istiod.token_file())),
        headers: HeaderMap::from_iter([cluster]),
    }
}

/// Runs the client in the background, while the test blocks on it or on the server.
pub(crate) struct Background(pub(crate) Runtime);

impl Background {
    pub(crate) fn new() -> Self {
        let mut builder = Builder::new_multi_thread();
        Self(builder.worker_threads(1).enable_all().build().unwrap())
    }

    #[track_caller]
    pub(crate) fn wait<T>(&self, future: impl Future<Output = T>) -> T {
        let bounded = async { tokio::time::timeout(Duration::from_secs(60), future).await };
        self.0.block_on(bounded).expect("an outcome in time")
    }

    #[track_caller]
    pub(crate) fn until(&self, done: impl Fn() -> bool) {
        self.wait(async {
            while !done() {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        });
    }
}
