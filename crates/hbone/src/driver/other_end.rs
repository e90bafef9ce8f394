//! What one end of a tunnel knows of the other, for a shortcut between them.

use std::any::Any;
use std::cell::RefCell;
use std::rc::{Rc, Weak};
use std::sync::Arc;

use super::ready::ReadyList;

pub(super) enum OtherEnd<T> {
    /// The payload goes through the tunnel.
    Apart,
    /// It may yet turn up on this thread, and find this end for as long as the guard is held.
    Awaited(#[expect(dead_code, reason = "it is only held")] Box<dyn Any>),
    Here(Weak<RefCell<T>>, Arc<ReadyList>),
}

impl<T> OtherEnd<T> {
    pub(super) fn is_here(&self) -> bool {
        matches!(self, Self::Here(other, _) if other.strong_count() > 0)
    }

    /// The means to wake its streams.
    pub(super) fn ready_list(&self) -> Option<&ReadyList> {
        match self {
            Self::Here(_, ready) => Some(ready),
            _ => None,
        }
    }

    pub(super) fn get(&self) -> Option<Rc<RefCell<T>>> {
        match self {
            Self::Here(other, _) => other.upgrade(),
            _ => None,
        }
    }
}
