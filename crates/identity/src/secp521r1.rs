//! Key exchange on P-521, which rustls does not offer.
//!
//! In TLS 1.2 a server may present a certificate only on a curve that the client has listed
//! (RFC 8422, section 5.3), and rustls lists the groups of its key exchange.

use aws_lc_rs::agreement::{self, ECDH_P521, PrivateKey, PublicKey, UnparsedPublicKey};
use rustls::crypto::{
    ActiveKeyExchange, CryptoProvider, GetRandomFailed, SharedSecret, SupportedKxGroup,
};
use rustls::{Error, NamedGroup, PeerMisbehaved};

use crate::IS_FIPS;

/// rustls's default cryptography, with P-521 as the last choice. It is for peers outside the mesh,
/// whose certificates may be on that curve.
pub fn provider_with_p521() -> CryptoProvider {
    let mut provider = rustls::crypto::aws_lc_rs::default_provider();
    if !IS_FIPS {
        provider.kx_groups.push(&Secp521r1);
    }
    provider
}

#[derive(Debug)]
struct Secp521r1;

impl SupportedKxGroup for Secp521r1 {
    fn start(&self) -> Result<Box<dyn ActiveKeyExchange>, Error> {
        let private = PrivateKey::generate(&ECDH_P521).map_err(|_| GetRandomFailed)?;
        let public = private.compute_public_key().map_err(|_| GetRandomFailed)?;
        Ok(Box::new(KeyExchange { private, public }))
    }

    fn name(&self) -> NamedGroup {
        NamedGroup::secp521r1
    }
}

struct KeyExchange {
    private: PrivateKey,
    public: PublicKey,
}

impl ActiveKeyExchange for KeyExchange {
    fn complete(self: Box<Self>, peer: &[u8]) -> Result<SharedSecret, Error> {
        /// The only form of a point that TLS allows. aws-lc reads others too.
        const UNCOMPRESSED: u8 = 4;
        let invalid = Error::from(PeerMisbehaved::InvalidKeyShare);
        if peer.first() != Some(&UNCOMPRESSED) {
            return Err(invalid);
        }
        let peer = UnparsedPublicKey::new(&ECDH_P521, peer);
        agreement::agree(&self.private, peer, invalid, |secret| Ok(secret.into()))
    }

    fn pub_key(&self) -> &[u8] {
        self.public.as_ref()
    }

    fn group(&self) -> NamedGroup {
        NamedGroup::secp521r1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_sides_agree_and_a_point_off_the_curve_is_refused() {
        let [ours, theirs, third] = [(); 3].map(|()| Secp521r1.start().unwrap());
        let [our_share, mut their_share] = [&ours, &theirs].map(|it| it.pub_key().to_vec());
        let secret = ours.complete(&their_share).unwrap();
        let same = theirs.complete(&our_share).unwrap();
        assert_eq!(secret.secret_bytes(), same.secret_bytes());
        assert_eq!(secret.secret_bytes().len(), 66);

        their_share[100] ^= 1;
        assert!(third.complete(&their_share).is_err());
    }
}
