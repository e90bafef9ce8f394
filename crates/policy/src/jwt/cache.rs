//! Tokens whose signatures have been verified.
//!
//! Only the parsing and the signature are remembered. Times, issuer and audience are checked on
//! every request, and an entry counts only under the very key set that verified it.

use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::HashMap;
use serde_json::Value as Json;

use super::keys::Fingerprint;
use super::token::Token;

#[derive(Clone)]
pub(super) struct Presented {
    pub token: Arc<Token>,
    pub verified_by: Option<Fingerprint>,
}

/// Two generations: when the young one is full it becomes the old one, and a hit in the old one is
/// moved back. So tokens in use stay, at constant cost and with no list to maintain.
pub(crate) struct TokenCache {
    young: HashMap<u64, Presented>,
    old: HashMap<u64, Presented>,
    young_bytes: usize,
    generation_bytes: usize,
    hasher: foldhash::quality::RandomState,
}

impl TokenCache {
    pub(crate) fn new(bytes: usize) -> Self {
        Self {
            young: HashMap::default(),
            old: HashMap::default(),
            young_bytes: 0,
            generation_bytes: bytes / 2,
            hasher: Default::default(),
        }
    }

    /// The token in `text`, from the cache or parsed anew. `None` if it is malformed.
    pub(super) fn read(&mut self, text: &[u8]) -> Option<Presented> {
        // Texts are compared only once all 64 bits of a keyed hash agree, so the time that the
        // comparison takes says nothing about other people's tokens.
        let hash = self.hasher.hash_one(text);
        let is_same = |entry: &Presented| *entry.token.text == *text;
        if let Some(entry) = self.young.get(&hash).filter(|entry| is_same(entry)) {
            return Some(entry.clone());
        }
        if let Some(entry) = self.old.remove(&hash).filter(is_same) {
            self.remember(entry.clone());
            return Some(entry);
        }
        Some(Presented {
            token: Arc::new(Token::parse(text)?),
            verified_by: None,
        })
    }

    pub(super) fn remember(&mut self, entry: Presented) {
        let bytes = footprint(&entry.token);
        if bytes > self.generation_bytes {
            return;
        }
        if self.young_bytes + bytes > self.generation_bytes {
            self.old = std::mem::take(&mut self.young);
            self.young_bytes = 0;
        }
        if self
            .young
            .insert(self.hasher.hash_one(&*entry.token.text), entry)
            .is_none()
        {
            self.young_bytes += bytes;
        }
    }
}

/// An estimate, on the high side, of the memory that an entry holds.
fn footprint(token: &Token) -> usize {
    /// A map keeps its members in blocks of this size, which are at least about half full.
    const BLOCK: usize = 640;
    fn of_members<'j>(members: impl ExactSizeIterator<Item = &'j Json>) -> usize {
        (1 + members.len() / 6) * BLOCK + members.map(of_value).sum::<usize>()
    }
    fn of_value(value: &Json) -> usize {
        match value {
            Json::Array(items) => items
                .iter()
                .map(|item| 2 * size_of::<Json>() + of_value(item))
                .sum(),
            Json::Object(members) => of_members(members.values()),
            _ => 16,
        }
    }
    // The text is held once as it came, and once decoded.
    size_of::<Token>()
        + 2 * size_of::<Presented>()
        + 2 * token.text.len()
        + of_members(token.claims.values())
}

#[cfg(test)]
mod tests {
    use base64::Engine as _;
    use base64::engine::general_purpose::URL_SAFE_NO_PAD;

    use super::*;

    fn text(subject: usize) -> Vec<u8> {
        let parts = [
            r#"{"alg":"HS256"}"#,
            &format!(r#"{{"sub":"{subject}"}}"#),
            "signature",
        ];
        parts
            .map(|part| URL_SAFE_NO_PAD.encode(part))
            .join(".")
            .into()
    }

    #[test]
    fn stays_bounded_and_keeps_the_token_in_use() {
        let mut cache = TokenCache::new(64 << 10);
        for subject in 0..2000 {
            let fresh = cache.read(&text(subject)).unwrap();
            assert_eq!(fresh.verified_by, None);
            cache.remember(Presented {
                verified_by: Some([1; 32]),
                ..fresh
            });
            assert_eq!(cache.read(&text(0)).unwrap().verified_by, Some([1; 32]));
            let held = cache.young.values().chain(cache.old.values());
            assert!(held.map(|entry| footprint(&entry.token)).sum::<usize>() <= 64 << 10);
        }
        assert_eq!(cache.read(&text(1)).unwrap().verified_by, None);
    }
}
