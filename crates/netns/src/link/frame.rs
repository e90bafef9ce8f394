//! Ethernet frames as a TAP device gives them: after a `virtio_net_hdr`, and with up to 64 KiB of
//! one TCP stream in each, which a network card would cut into segments (GSO).

use std::ops::Range;

/// The size of a `virtio_net_hdr`, and the offsets of its fields.
const VIRTIO: usize = 10;
const GSO_TYPE: usize = 1;
const GSO_SIZE: usize = 4;
const CSUM_START: usize = 6;
const GSO_TCPV4: u8 = 1;
const GSO_TCPV6: u8 = 4;

/// Where the IP header starts.
const IP: usize = VIRTIO + 14;
const IPV6_HEADER: usize = 40;
const PROTOCOL_TCP: u32 = 6;
const PROTOCOL_ICMPV6: u8 = 58;
const FIN_AND_PSH: u8 = 0x09;

/// One or more wire-sized packets.
pub(super) struct Frame<'a> {
    bytes: &'a [u8],
    gso: Option<Gso>,
}

#[derive(Clone, Copy)]
struct Gso {
    /// Where the TCP header starts.
    tcp: usize,
    /// Where the payload starts.
    payload: usize,
    segment_size: usize,
    is_ipv4: bool,
}

impl<'a> Frame<'a> {
    pub(super) fn new(bytes: &'a [u8]) -> Self {
        let gso = Gso::of(bytes);
        Self { bytes, gso }
    }

    /// Whether it is ARP, or IPv6's equivalent.
    pub(super) fn is_neighbor_discovery(&self) -> bool {
        match self.bytes.get(IP - 2..IP) {
            Some([0x08, 0x06]) => true,
            Some([0x86, 0xdd]) => {
                self.bytes.get(IP + 6) == Some(&PROTOCOL_ICMPV6)
                    && matches!(self.bytes.get(IP + IPV6_HEADER), Some(133..=137))
            }
            _ => false,
        }
    }

    /// How many packets it would be on a wire.
    pub(super) fn segments(&self) -> usize {
        self.gso.map_or(1, |gso| {
            (self.bytes.len() - gso.payload).div_ceil(gso.segment_size)
        })
    }

    /// The size of one of them, from its Ethernet header on.
    pub(super) fn wire_size(&self, segment: usize) -> usize {
        let with_virtio = self.gso.map_or(self.bytes.len(), |gso| {
            gso.payload + self.payload(gso, &(segment..segment + 1)).len()
        });
        with_virtio.saturating_sub(VIRTIO)
    }

    /// A frame of just these segments.
    pub(super) fn slice(&self, segments: Range<usize>) -> Vec<u8> {
        let Some(gso) = self.gso.filter(|_| segments.len() < self.segments()) else {
            return self.bytes.to_vec();
        };
        let mut frame = [&self.bytes[..gso.payload], self.payload(gso, &segments)].concat();
        let (tcp, length) = (gso.tcp, frame.len());
        if segments.len() == 1 {
            frame[GSO_TYPE] = 0;
            frame[GSO_SIZE..GSO_SIZE + 2].fill(0);
        }

        let addresses = if gso.is_ipv4 {
            let id = u16::from_be_bytes(field(&frame, IP + 4));
            put(&mut frame, IP + 2, (length - IP) as u16);
            put(&mut frame, IP + 4, id.wrapping_add(segments.start as u16));
            put(&mut frame, IP + 10, 0);
            let checksum = !sum(&frame[IP..tcp], 0);
            put(&mut frame, IP + 10, checksum);
            IP + 12..IP + 20
        } else {
            put(&mut frame, IP + 4, (length - IP - IPV6_HEADER) as u16);
            IP + 8..IP + IPV6_HEADER
        };

        let skipped = (segments.start * gso.segment_size) as u32;
        let sequence = u32::from_be_bytes(field(&frame, tcp + 4)).wrapping_add(skipped);
        frame[tcp + 4..tcp + 8].copy_from_slice(&sequence.to_be_bytes());
        if segments.end < self.segments() {
            frame[tcp + 13] &= !FIN_AND_PSH;
        }
        // An offloaded checksum covers only the pseudo-header so far.
        let partial = sum(&frame[addresses], PROTOCOL_TCP + (length - tcp) as u32);
        put(&mut frame, tcp + 16, partial);
        frame
    }

    fn payload(&self, gso: Gso, segments: &Range<usize>) -> &[u8] {
        let offset =
            |segment: usize| (gso.payload + segment * gso.segment_size).min(self.bytes.len());
        &self.bytes[offset(segments.start)..offset(segments.end)]
    }
}

impl Gso {
    fn of(bytes: &[u8]) -> Option<Self> {
        let virtio = bytes.get(..VIRTIO)?;
        let (is_ipv4, ip_header) = match virtio[GSO_TYPE] {
            GSO_TCPV4 => (true, 20),
            GSO_TCPV6 => (false, IPV6_HEADER),
            _ => return None,
        };
        let segment_size = usize::from(u16::from_ne_bytes(field(virtio, GSO_SIZE)));
        let tcp = VIRTIO + usize::from(u16::from_ne_bytes(field(virtio, CSUM_START)));
        let payload = tcp + usize::from(bytes.get(tcp + 12)? >> 4) * 4;
        let is_whole = tcp >= IP + ip_header && payload >= tcp + 20 && payload < bytes.len();
        (is_whole && segment_size > 0).then_some(Self {
            tcp,
            payload,
            segment_size,
            is_ipv4,
        })
    }
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    std::array::from_fn(|index| bytes[at + index])
}

fn put(bytes: &mut [u8], at: usize, value: u16) {
    bytes[at..at + 2].copy_from_slice(&value.to_be_bytes());
}

/// The one's complement sum of RFC 1071.
fn sum(bytes: &[u8], initial: u32) -> u16 {
    let words = bytes.as_chunks().0.iter();
    let total = words.fold(initial, |total, word| {
        total + u32::from(u16::from_be_bytes(*word))
    });
    let folded = (total & 0xffff) + (total >> 16);
    (folded + (folded >> 16)) as u16
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    const TCP: usize = IP + 20;
    pub(in crate::link) const HEADERS: usize = TCP + 20;

    /// A frame of TCP over IPv4 with FIN set, whose segments are 1,000 bytes on the wire.
    pub(in crate::link) fn gso_frame(payload: usize) -> Vec<u8> {
        let mut frame = vec![0; HEADERS];
        frame[GSO_TYPE] = GSO_TCPV4;
        frame[GSO_SIZE..][..2].copy_from_slice(&946u16.to_ne_bytes());
        frame[CSUM_START..][..2].copy_from_slice(&34u16.to_ne_bytes());
        (frame[IP - 2], frame[IP]) = (0x08, 0x45);
        frame[TCP + 4..][..4].copy_from_slice(&(u32::MAX - 45).to_be_bytes());
        (frame[TCP + 12], frame[TCP + 13]) = (0x50, 0x11);
        frame.extend((0..payload).map(|index| (index % 251) as u8));
        frame
    }

    #[test]
    fn slices_are_packets_in_their_own_right() {
        let bytes = gso_frame(2 * 946 + 8);
        let frame = Frame::new(&bytes);
        assert_eq!(frame.segments(), 3);
        assert_eq!([0, 2].map(|index| frame.wire_size(index)), [1000, 62]);

        let (first, rest) = (frame.slice(0..1), frame.slice(1..3));
        let payload = [&first[HEADERS..], &rest[HEADERS..]].concat();
        assert_eq!(payload, bytes[HEADERS..]);
        assert_eq!([first[GSO_TYPE], rest[GSO_TYPE]], [0, GSO_TCPV4]);
        assert_eq!([first[TCP + 13], rest[TCP + 13]], [0x10, 0x11]);
        assert_eq!(u32::from_be_bytes(field(&rest, TCP + 4)), 900);
        assert_eq!(u16::from_be_bytes(field(&rest, IP + 2)), 40 + 946 + 8);
        assert_eq!(sum(&rest[IP..TCP], 0), 0xffff);
    }

    #[test]
    fn a_frame_cut_short_anywhere_is_still_passed_on() {
        let bytes = gso_frame(1000);
        for length in 0..bytes.len() {
            let frame = Frame::new(&bytes[..length]);
            assert!(!frame.is_neighbor_discovery());
            assert_eq!(frame.slice(0..frame.segments()), bytes[..length]);
        }
    }
}
