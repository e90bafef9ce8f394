//! The egress gateway's reader of the host that a client asks for.

use culvert_mesh::egress::{HostSource, Name, dns_name};
use culvert_proxy::peek::{self, PeekError, Source};
use tokio::runtime::{Builder, Runtime};

use crate::wire::pieces;

/// `server_name` is what the sniffer found in the same bytes.
pub(crate) fn check(input: &[u8], server_name: Option<&str>) {
    let whole = read([input].into_iter());
    assert_eq!(read(pieces(input)), whole, "cuts change the name");

    let by_tls = whole
        .as_ref()
        .ok()
        .filter(|it| it.host_source == HostSource::Tls);
    assert_eq!(
        by_tls.map(|name| name.host.clone()),
        server_name.and_then(dns_name)
    );
    if let Ok(Name { host, .. }) = whole {
        assert_eq!(
            dns_name(&host).as_ref(),
            Some(&host),
            "it has two spellings"
        );
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
        assert!(host.bytes().all(is_plain), "{host:?}");
    }
}

fn read<'a>(pieces: impl Iterator<Item = &'a [u8]>) -> Result<Name, PeekError> {
    thread_local! {
        static RUNTIME: Runtime = Builder::new_current_thread().enable_time().build().unwrap();
    }
    let (mut client, mut bytes) = (Client(pieces), Vec::new());
    RUNTIME
        .with(|runtime| runtime.block_on(peek::read(&mut client, HostSource::Either, &mut bytes)))
}

struct Client<I>(I);

impl<'a, I: Iterator<Item = &'a [u8]>> Source for Client<I> {
    async fn read_ahead(&mut self, bytes: &mut Vec<u8>) -> bool {
        self.0.next().map(|piece| bytes.extend(piece)).is_some()
    }
}
