//! An external authorizer's settings, and its gRPC replies.

use bytes::Bytes;
use culvert_policy::ext_authz::{Outcome, Providers, is_reserved};
use culvert_proto::h1::parse_request;
use culvert_proto::head::Head;

/// An entry of `extensionProviders` if it is JSON, and otherwise a `CheckResponse`.
pub fn check(input: &[u8]) {
    if let Ok(entry) = serde_json::from_slice(input) {
        let mut providers = Providers::default();
        let _ = providers.add(&entry);
        assert!(providers.add(&entry).is_err(), "a name is declared twice");
        return;
    }
    match culvert_ext_authz::read_response(Bytes::copy_from_slice(input)) {
        Outcome::Allowed(edits) => {
            let (text, mut head) = (
                b"PUT /a HTTP/1.1\r\nHost: b\r\nContent-Length: 1\r\n\r\n",
                Head::default(),
            );
            parse_request(text, &mut head).unwrap();
            let original = head.clone();
            assert!(
                edits
                    .request
                    .iter()
                    .chain(&edits.response)
                    .all(|edit| edit.apply(&mut head))
            );
            head.retain(|field| is_reserved(field.name));
            assert_eq!(head, original);
        }
        Outcome::Denied(denial) => {
            assert!((200..600).contains(&denial.status.as_u16()));
            assert!(
                !denial
                    .headers
                    .iter()
                    .any(|(name, _)| is_reserved(name.as_ref()))
            );
        }
        Outcome::Failed(_) | Outcome::Unusable(_) => {}
    }
}
