//! Reading and writing DNS messages.

use std::convert::Infallible;
use std::net::IpAddr;
use std::time::Duration;

use culvert_mesh::Family;
use domain::base::iana::{Class, Opcode, OptRcode, Rcode};
use domain::base::message_builder::{AnswerBuilder, PushError};
use domain::base::opt::OptRecord;
use domain::base::wire::Composer;
use domain::base::{Message, MessageBuilder, Name, Rtype, StaticCompressor, ToName};
use domain::dep::octseq::{Array, OctetsBuilder, Truncate};
use domain::rdata::{A, Aaaa, Cname};

/// In seconds, as ztunnel's.
const TTL: u32 = 30;

/// The most that UDP carries without EDNS (RFC 1035, section 4.2.1).
const PLAIN_UDP_SIZE: u16 = 512;
/// The most that we send with it. Replies cross only loopback, so they are never fragmented.
const EDNS_UDP_SIZE: u16 = 4096;
/// An OPT record with no options.
const OPT_SIZE: usize = 11;
/// A query with more additional records counts as having no OPT. Each name on the way to it can
/// cost 255 compression pointers.
const MAX_ADDITIONAL: u16 = 4;

/// How a message travels, which bounds the size of its reply.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Transport {
    /// In one datagram.
    Udp,
    /// On a stream, after its length.
    Tcp,
}

/// The records that answer a question about a service.
pub struct Records<'a> {
    /// The service's hostname, if the name was found by taking a search suffix off it.
    pub canonical: Option<&'a str>,
    /// In random order. Empty if the service has none of the family.
    pub addresses: Vec<IpAddr>,
}

/// A message that asks for a reply. Nothing past its header need be well formed.
pub struct Query<'a> {
    message: Message<&'a [u8]>,
    pub(crate) transport: Transport,
}

type Builder = AnswerBuilder<StaticCompressor<Buffer>>;

impl<'a> Query<'a> {
    /// `None` for a reply or a partial header, which get no reply in turn.
    pub fn new(bytes: &'a [u8], transport: Transport) -> Option<Self> {
        let message = Message::from_octets(bytes).ok()?;
        (!message.header().qr()).then_some(Self { message, transport })
    }

    /// The message as it came.
    pub fn bytes(&self) -> &[u8] {
        self.message.as_slice()
    }

    /// The name, in lower case, if this is an ordinary question about a host's addresses.
    pub fn address_question(&self) -> Option<(String, Family)> {
        let question = self.message.sole_question().ok()?;
        let family = match question.qtype() {
            Rtype::A => Family::V4,
            Rtype::AAAA => Family::V6,
            _ => return None,
        };
        if self.message.header().opcode() != Opcode::QUERY || question.qclass() != Class::IN {
            return None;
        }
        let labels = question.qname().iter().filter(|label| !label.is_root());
        // A dot inside a label would make this another name.
        let labels = labels.map(|label| {
            str::from_utf8(label.as_slice())
                .ok()
                .filter(|text| !text.contains('.'))
        });
        let name = labels.collect::<Option<Vec<_>>>()?.join(".");
        Some((name.to_ascii_lowercase(), family))
    }

    /// The type that is asked for, if there is a question.
    pub(crate) fn kind(&self) -> Option<Rtype> {
        Some(self.message.first_question()?.qtype())
    }

    /// Whether the same bytes may get the same reply: one question, with no cookie or signature.
    pub(crate) fn is_repeatable(&self) -> bool {
        let (header, counts) = (self.message.header(), self.message.header_counts());
        let bare_opts = self.opt().filter(|it| it.opt().is_empty()).iter().len();
        header.opcode() == Opcode::QUERY
            && (counts.qdcount(), counts.ancount(), counts.nscount()) == (1, 0, 0)
            && usize::from(counts.arcount()) == bare_opts
    }

    /// A zone transfer's reply is many messages, not one.
    pub fn is_transfer(&self) -> bool {
        self.transport == Transport::Tcp && self.message.is_xfr()
    }

    /// The code of `reply`, if that is a reply to this query.
    pub fn outcome(&self, reply: &[u8]) -> Option<Rcode> {
        let reply = Message::from_octets(reply).ok()?;
        let header = reply.header();
        // A server that rejects a query may leave the question out.
        let is_about_it = reply.header_counts().qdcount() == 0 || reply.is_answer(&self.message);
        (header.qr() && header.id() == self.message.header().id() && is_about_it)
            .then(|| header.rcode())
    }

    /// A reply with no records.
    pub fn failure(&self, code: Rcode) -> Vec<u8> {
        self.reply(code.into(), |_| Ok(()))
    }

    /// As many of the addresses as fit. If some do not, the client is told to ask over TCP.
    pub fn answer(&self, found: &Records<'_>) -> Vec<u8> {
        if self.opt().is_some_and(|opt| opt.version() != 0) {
            return self.reply(OptRcode::BADVERS, |_| Ok(()));
        }
        let Some(question) = self.message.first_question() else {
            return self.failure(Rcode::FORMERR);
        };
        let canonical = found.canonical.filter(|_| !found.addresses.is_empty());
        let canonical = canonical.and_then(|name| name.parse::<Name<Array<255>>>().ok());
        self.reply(OptRcode::NOERROR, |answers| {
            answers.header_mut().set_aa(true);
            match &canonical {
                None => push_addresses(answers, question.qname(), &found.addresses),
                Some(canonical) => {
                    answers.push((question.qname(), TTL, Cname::new(canonical)))?;
                    push_addresses(answers, canonical, &found.addresses)
                }
            }
        })
    }

    fn opt(&self) -> Option<OptRecord<&[u8]>> {
        let is_ordinary = self.message.header_counts().arcount() <= MAX_ADDITIONAL;
        is_ordinary.then(|| self.message.opt()).flatten()
    }

    fn reply(
        &self,
        code: OptRcode,
        fill: impl FnOnce(&mut Builder) -> Result<(), PushError>,
    ) -> Vec<u8> {
        let opt = self.opt();
        let size = match (self.transport, &opt) {
            (Transport::Tcp, _) => u16::MAX,
            (Transport::Udp, None) => PLAIN_UDP_SIZE,
            (Transport::Udp, Some(opt)) => {
                opt.udp_payload_size().clamp(PLAIN_UDP_SIZE, EDNS_UDP_SIZE)
            }
        };
        let Ok(mut builder) = MessageBuilder::from_target(StaticCompressor::new(Buffer::default()));
        let asked = self.message.header();
        let header = builder.header_mut();
        header.set_id(asked.id());
        header.set_qr(true);
        header.set_opcode(asked.opcode());
        header.set_rd(asked.rd());
        header.set_cd(asked.cd());
        header.set_ra(true);
        header.set_rcode(code.rcode());

        // The builder stops short of its limit, by one byte.
        builder.set_push_limit(usize::from(size) + 1 - opt.as_ref().map_or(0, |_| OPT_SIZE));
        let mut questions = builder.question();
        let question = self.message.first_question();
        let echoed = question.map_or(Ok(()), |question| questions.push(question));
        let mut answers = questions.answer();
        if echoed.and_then(|()| fill(&mut answers)).is_err() {
            answers.header_mut().set_tc(true);
        }
        let mut additional = answers.additional();
        additional.clear_push_limit();
        if let Some(theirs) = opt {
            // Cannot fail: there is no limit now, and no option.
            let _ = additional.opt(|ours| {
                ours.set_udp_payload_size(EDNS_UDP_SIZE);
                ours.set_dnssec_ok(theirs.dnssec_ok());
                ours.set_rcode(code);
                Ok(())
            });
        }
        additional.finish().into_target().0
    }
}

/// A recursive query of our own, with a random id.
pub fn question(name: &str, kind: Rtype) -> Option<Vec<u8>> {
    let Ok(mut builder) = MessageBuilder::from_target(Buffer::default());
    builder.header_mut().set_id(rand::random());
    builder.header_mut().set_rd(true);
    let mut questions = builder.question();
    questions
        .push((name.parse::<Name<Array<255>>>().ok()?, kind))
        .ok()?;
    Some(questions.finish().0)
}

/// The reply to a [`question`].
pub struct Answer {
    /// The response code.
    pub code: Rcode,
    /// Whether the server asks for the question again over TCP. The records are then not read.
    pub is_truncated: bool,
    /// Those of the kind that was asked for.
    pub addresses: Vec<IpAddr>,
    /// The least of its records', aliases included.
    pub ttl: Duration,
}

impl Answer {
    /// Reads the addresses of this `kind`, A or AAAA. `None` if the reply is malformed.
    pub fn read(reply: &[u8], kind: Rtype) -> Option<Self> {
        let reply = Message::from_octets(reply).ok()?;
        let mut answer = Self {
            code: reply.header().rcode(),
            is_truncated: reply.header().tc(),
            addresses: Vec::new(),
            ttl: Duration::MAX,
        };
        for record in reply.answer().ok()?.take_while(|_| !answer.is_truncated) {
            let record = record.ok()?;
            answer.ttl = answer.ttl.min(record.ttl().into_duration());
            answer.addresses.extend(match record.rtype() {
                other if other != kind => None,
                Rtype::A => Some(IpAddr::V4(record.to_record::<A>().ok()??.data().addr())),
                _ => Some(IpAddr::V6(record.to_record::<Aaaa>().ok()??.data().addr())),
            });
        }
        Some(answer)
    }
}

/// Where the TTLs are in a reply that a cache may keep.
pub struct TtlFields {
    offsets: Box<[u16]>,
    /// How long it may be kept.
    pub lifetime: Duration,
}

impl TtlFields {
    /// `None` for a failure, a truncated reply, or a negative one without an SOA (RFC 2308).
    pub fn find(reply: &[u8]) -> Option<Self> {
        let message = Message::from_octets(reply).ok()?;
        let header = message.header();
        if header.tc() || ![Rcode::NOERROR, Rcode::NXDOMAIN].contains(&header.rcode()) {
            return None;
        }
        let asked = message.sole_question().ok()?.qtype();
        let (mut offsets, mut seconds, mut is_final) = (Vec::new(), u32::MAX, false);
        let mut next = Some(message.answer().ok()?);
        while let Some(mut section) = next {
            while let Some(record) = section.next() {
                let (record, end) = (record.ok()?, section.pos());
                let data = end - usize::from(record.rdlen());
                match record.rtype() {
                    // Its TTL holds flags, and the high bits of the code.
                    Rtype::OPT if record.ttl().as_secs() >> 24 == 0 => continue,
                    Rtype::OPT => return None,
                    Rtype::SOA if asked != Rtype::SOA => {
                        let minimum = reply[data..end].last_chunk()?;
                        (seconds, is_final) = (seconds.min(u32::from_be_bytes(*minimum)), true);
                    }
                    kind => is_final |= kind == asked && header.rcode() == Rcode::NOERROR,
                }
                seconds = seconds.min(record.ttl().as_secs());
                // The TTL and the length come just before the data.
                offsets.push(u16::try_from(data - 6).ok()?);
            }
            next = section.next_section().ok()?;
        }
        // A TTL with its high bit set counts as zero (RFC 2181, section 8).
        (is_final && seconds >> 31 == 0).then(|| Self {
            offsets: offsets.into(),
            lifetime: Duration::from_secs(seconds.into()),
        })
    }

    /// Takes `age` off each TTL of the reply that they were found in.
    pub fn age(&self, reply: &mut [u8], age: Duration) {
        let age = u32::try_from(age.as_secs()).unwrap_or(u32::MAX);
        for &offset in &self.offsets {
            if let Some(field) = reply[offset.into()..].first_chunk_mut() {
                *field = u32::from_be_bytes(*field).saturating_sub(age).to_be_bytes();
            }
        }
    }
}

fn push_addresses(
    answers: &mut Builder,
    owner: &impl ToName,
    addresses: &[IpAddr],
) -> Result<(), PushError> {
    addresses.iter().try_for_each(|&address| match address {
        IpAddr::V4(ip) => answers.push((owner, TTL, A::new(ip))),
        IpAddr::V6(ip) => answers.push((owner, TTL, Aaaa::new(ip))),
    })
}

/// Lets `domain` write to a `Vec` without its `alloc` feature, which brings in a hash map.
#[derive(Default)]
struct Buffer(Vec<u8>);

impl Composer for Buffer {}

impl OctetsBuilder for Buffer {
    type AppendError = Infallible;

    fn append_slice(&mut self, slice: &[u8]) -> Result<(), Infallible> {
        self.0.extend_from_slice(slice);
        Ok(())
    }
}

impl Truncate for Buffer {
    fn truncate(&mut self, length: usize) {
        self.0.truncate(length);
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}
