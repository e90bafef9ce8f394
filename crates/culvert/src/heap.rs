//! Gives memory back to the system after a burst.

use std::time::Duration;

use culvert_control::in_background;
use culvert_proxy::thread_cpu_time;
use tokio::time::sleep;

const PERIOD: Duration = Duration::from_secs(5);

/// The pause after a pass, in lengths of that pass. A large heap takes longer, and is left longer.
const REST: u32 = 1000;

/// Runs for ever. The allocator would otherwise keep the pages of its busiest moment.
pub(crate) async fn release_free_memory() {
    let mut pause = PERIOD;
    loop {
        sleep(pause).await;
        let pass = in_background(|| {
            let before = thread_cpu_time();
            culvert_sys::release_free_memory();
            thread_cpu_time().saturating_sub(before)
        });
        pause = (pass.await * REST).clamp(PERIOD, 12 * PERIOD);
    }
}
