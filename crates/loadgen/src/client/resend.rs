//! Sending a call again when an HTTP/2 server says that it did not process it: RFC 9113, section 8.7.

use std::sync::Once;
use std::time::Duration;

use super::{Cause, Failure};

const MAX_RESENDS: u32 = 10;

/// How often one call has been sent again. All of its attempts share its clock and its timeout.
#[derive(Default)]
pub(super) struct Resends(u32);

impl Resends {
    /// Returns when the call may be sent again, or gives back the `failure` that ends it.
    pub(super) async fn after(&mut self, failure: Failure) -> Result<(), Failure> {
        static TOLD: Once = Once::new();

        if !failure.is_unprocessed || self.0 == MAX_RESENDS {
            return Err(failure);
        }
        TOLD.call_once(|| {
            log!(
                Info,
                "The server did not process a call ({failure}). Such calls are sent again, \
                 and their time includes every attempt"
            )
        });
        // A GOAWAY asks for a new connection, but a server that keeps refusing streams is busy.
        if failure.cause != Cause::GoAway && self.0 > 0 {
            Box::pin(tokio::time::sleep(Duration::from_millis(1 << (self.0 - 1)))).await;
        }
        self.0 += 1;
        Ok(())
    }
}
