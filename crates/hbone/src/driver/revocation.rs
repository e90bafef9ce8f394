//! Cuts a tunnel whose peer is no longer trusted.

use std::rc::Rc;
use std::sync::Arc;

use tokio::task::spawn_local;
use tokio_util::task::AbortOnDropHandle;

use super::tunnel::{SharedTunnel, Tunnel};
use crate::TunnelError;

impl Tunnel {
    pub(crate) fn peer_path(&mut self) -> &mut Vec<[u8; 16]> {
        &mut self.state.peer_path
    }
}

/// The wait is a task of its own, so that it costs a turn nothing.
pub(crate) fn cut_when(tunnel: &SharedTunnel, revoked: impl Future<Output = ()> + 'static) {
    let weak = Rc::downgrade(tunnel);
    let task = spawn_local(async move {
        revoked.await;
        let Some(tunnel) = weak.upgrade() else { return };
        let tunnel = &mut *tunnel.borrow_mut();
        (tunnel.state.error).get_or_insert_with(|| Arc::new(TunnelError::Revoked));
        tunnel.release();
    });
    tunnel.borrow_mut().revocation = Some(AbortOnDropHandle::new(task));
}
