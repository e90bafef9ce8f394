//! A worker's own memory, which spares the engine locks and allocations.

use crate::index::Atom;
use crate::jwt::TokenCache;
use crate::normalize::RequestIds;

/// Reusable buffers and a cache of verified tokens. Keep one per thread, and use it with any engine.
pub struct Scratch {
    pub(crate) atoms: Vec<Atom>,
    pub(crate) tokens: TokenCache,
    pub(crate) request_ids: RequestIds,
}

impl Scratch {
    /// The memory that the token cache may use, unless another amount is given.
    pub const DEFAULT_TOKEN_CACHE_BYTES: usize = 8 << 20;

    /// Allocates nothing until it is used.
    pub fn new() -> Self {
        Self::with_token_cache(Self::DEFAULT_TOKEN_CACHE_BYTES)
    }

    /// Lets the token cache use about this many bytes. With 0, every signature is checked anew.
    pub fn with_token_cache(bytes: usize) -> Self {
        Self {
            atoms: Vec::new(),
            tokens: TokenCache::new(bytes),
            request_ids: RequestIds::default(),
        }
    }
}

impl Default for Scratch {
    fn default() -> Self {
        Self::new()
    }
}
