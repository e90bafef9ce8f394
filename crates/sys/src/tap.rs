//! Virtual Ethernet devices, and the priority that a thread needs to serve them on time.

use std::ffi::{c_char, c_short, c_ulong};
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;

/// Makes the TAP device `name` in the calling thread's network namespace. It lasts as long as the
/// file, which does not block.
///
/// Each frame follows a `virtio_net_hdr`. Checksums and TCP segmentation are left to the reader.
pub fn open_tap(name: &str) -> io::Result<File> {
    if name.len() >= libc::IFNAMSIZ {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    let file = (File::options().read(true).write(true))
        .custom_flags(libc::O_NONBLOCK)
        .open("/dev/net/tun")?;
    // SAFETY: `ifreq` is plain data, for which all zeros are valid.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    for (to, from) in request.ifr_name.iter_mut().zip(name.bytes()) {
        *to = from as c_char;
    }
    request.ifr_ifru.ifru_flags = (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR) as c_short;
    let offloads = libc::TUN_F_CSUM | libc::TUN_F_TSO4 | libc::TUN_F_TSO6;
    // SAFETY: the first call takes an `ifreq`, which outlives it, and the second an integer.
    let has_failed = unsafe {
        libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, &raw mut request) < 0
            || libc::ioctl(file.as_raw_fd(), libc::TUNSETOFFLOAD, offloads as c_ulong) < 0
    };
    if has_failed {
        return Err(io::Error::last_os_error());
    }
    Ok(file)
}
