//! Reads a SETTINGS frame (RFC 9113, section 6.5).

use super::frame::{MAX_31_BITS, MAX_FRAME_SIZE, MIN_FRAME_SIZE, setting};
use super::violation::Violation;
use crate::Role;

/// What one SETTINGS frame changes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    /// The smallest that the frame names, which an encoder must go down to.
    pub header_table_size: Option<u32>,
    /// How many streams we may have open.
    pub max_streams: Option<u32>,
    /// The window that each of our streams starts with.
    pub initial_window: Option<u32>,
    /// The largest frame that we may send.
    pub max_frame_size: Option<u32>,
    /// Whether the frame offers the extended CONNECT of RFC 8441.
    pub enables_connect: bool,
}

impl Settings {
    /// Reads the payload of a frame that the end in this `role` has received.
    pub(super) fn parse(payload: &[u8], role: Role) -> Result<Self, Violation> {
        let (pairs, []) = payload.as_chunks::<6>() else {
            return Err(Violation::FrameSize);
        };
        let mut settings = Self::default();
        for &[high, low, value @ ..] in pairs {
            match (u16::from_be_bytes([high, low]), u32::from_be_bytes(value)) {
                (setting::HEADER_TABLE_SIZE, size) => {
                    let smallest = settings.header_table_size.get_or_insert(size);
                    *smallest = size.min(*smallest);
                }
                (setting::ENABLE_PUSH, 1) if role == Role::Server => {}
                (setting::ENABLE_PUSH, 1..) => return Err(Violation::Setting),
                (setting::MAX_CONCURRENT_STREAMS, max) => settings.max_streams = Some(max),
                (setting::INITIAL_WINDOW_SIZE, size @ ..=MAX_31_BITS) => {
                    settings.initial_window = Some(size);
                }
                (setting::INITIAL_WINDOW_SIZE, _) => return Err(Violation::FlowControl),
                (setting::MAX_FRAME_SIZE, size @ MIN_FRAME_SIZE..=MAX_FRAME_SIZE) => {
                    settings.max_frame_size = Some(size);
                }
                (setting::ENABLE_CONNECT_PROTOCOL, 1) => settings.enables_connect = true,
                (setting::MAX_FRAME_SIZE, _) | (setting::ENABLE_CONNECT_PROTOCOL, 2..) => {
                    return Err(Violation::Setting);
                }
                _ => {}
            }
        }
        Ok(settings)
    }
}
