//! How the kernel schedules the calling thread.

use std::io;
use std::time::Duration;

/// Gives the calling thread the lowest real-time priority, so that it preempts ordinary threads.
pub fn schedule_in_real_time() -> io::Result<()> {
    // SAFETY: `sched_param` is plain data, which outlives the call, and the thread is this one.
    let error = unsafe {
        let mut parameters: libc::sched_param = std::mem::zeroed();
        parameters.sched_priority = 1;
        libc::pthread_setschedparam(libc::pthread_self(), libc::SCHED_FIFO, &parameters)
    };
    match error {
        0 => Ok(()),
        _ => Err(io::Error::from_raw_os_error(error)),
    }
}

/// Gives the calling thread a niceness and a time slice. From Linux 6.12, a thread with a shorter
/// slice preempts it on waking. Earlier kernels ignore the slice.
pub fn schedule_in_background(niceness: i32, slice: Duration) -> io::Result<()> {
    let attributes = libc::sched_attr {
        size: size_of::<libc::sched_attr>() as u32,
        sched_policy: libc::SCHED_OTHER as u32,
        sched_flags: 0,
        sched_nice: niceness,
        sched_priority: 0,
        sched_runtime: slice.as_nanos() as u64,
        sched_deadline: 0,
        sched_period: 0,
    };
    // SAFETY: `attributes` states its own size and outlives the call, and 0 names this thread.
    match unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
