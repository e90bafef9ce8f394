//! What comes of asking a provider, as plain data that stays with its request.

use bytes::Bytes;
use culvert_codec::codec;
use culvert_proto::head::Head;
use http::{HeaderName, HeaderValue, StatusCode};

/// What came of asking a provider about one request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Answer {
    /// The provider's name. The answer counts for no other.
    pub provider: String,
    /// What it said.
    pub outcome: Outcome,
}

/// What a provider said, or why it did not.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The request may go on to the other policies, with these changes.
    Allowed(Edits),
    /// The caller gets this response.
    Denied(Denial),
    /// The provider was down or slow, or reported an error. `failOpen` covers this.
    Failed(String),
    /// The provider could not be asked, or its answer cannot be followed. `failOpen` does not cover
    /// this, since a caller may be able to bring it about.
    Unusable(String),
}

/// A provider's changes to an exchange that it allows.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Edits {
    /// To the request, in order.
    pub request: Vec<Edit>,
    /// To the application's response, in order.
    pub response: Vec<Edit>,
}

/// A change to one header.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Edit {
    /// The header.
    pub name: HeaderName,
    /// Its new value.
    pub value: HeaderValue,
    /// What becomes of any values that it has.
    pub action: EditAction,
}

/// Envoy's ways to change a header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EditAction {
    /// Adds the value beside them.
    Append,
    /// Adds the value if there are none.
    AddIfAbsent,
    /// Puts the value in their place.
    Set,
    /// The same, but only if there are some.
    SetIfPresent,
    /// Removes them.
    Remove,
}

/// The response that a provider gives in the application's place.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Denial {
    /// From 200 to 599.
    pub status: StatusCode,
    /// None of them [is reserved](is_reserved).
    pub headers: Vec<(HeaderName, HeaderValue)>,
    /// It may be empty.
    pub body: Bytes,
}

impl Answer {
    /// The provider's changes, if it allowed the request.
    pub fn edits(&self) -> Option<&Edits> {
        match &self.outcome {
            Outcome::Allowed(edits) => Some(edits),
            _ => None,
        }
    }

    /// About how much memory it holds for as long as an allowed request lasts.
    pub fn held_bytes(&self) -> usize {
        let edits = self
            .edits()
            .into_iter()
            .flat_map(|it| it.request.iter().chain(&it.response));
        let size = |it: &Edit| size_of::<Edit>() + it.name.as_str().len() + it.value.len();
        size_of::<Self>() + edits.map(size).sum::<usize>()
    }
}

impl Edit {
    /// Removes the header `name`. `None` if no header can have that name.
    pub fn removal(name: &[u8]) -> Option<Self> {
        Some(Self {
            name: HeaderName::from_bytes(name).ok()?,
            value: HeaderValue::from_static(""),
            action: EditAction::Remove,
        })
    }

    /// As [`Self::apply`], but joins an appended value to the caller's, as Envoy does. On a line of
    /// its own, the caller's could pass for the provider's.
    #[must_use]
    pub fn apply_to_request(&self, head: &mut Head) -> bool {
        let name = self.name.as_str();
        if self.action != EditAction::Append || is_reserved(name.as_bytes()) {
            return self.apply(head);
        }
        let separator: &[u8] = if name == "cookie" { b"; " } else { b"," };
        let values = head.get_all(name).chain([self.value.as_bytes()]);
        let joined = Vec::from_iter(values.filter(|it| !it.is_empty())).join(separator);
        head.set(name.as_bytes(), &joined).is_ok()
    }

    /// Makes the change, unless the header [is reserved](is_reserved). False if `head` has no room.
    #[must_use]
    pub fn apply(&self, head: &mut Head) -> bool {
        let (name, value) = (self.name.as_str(), self.value.as_bytes());
        match (self.action, head.contains(name)) {
            _ if is_reserved(name.as_bytes()) => true,
            (EditAction::AddIfAbsent, true) | (EditAction::SetIfPresent, false) => true,
            (EditAction::Append, _) => head.append(name.as_bytes(), value).is_ok(),
            (EditAction::Remove, _) => {
                head.remove(name);
                true
            }
            _ => head.set(name.as_bytes(), value).is_ok(),
        }
    }
}

/// Whether no provider may change this header: it names the host or the caller, or frames the message.
pub fn is_reserved(name: &[u8]) -> bool {
    frames(name)
        || name.eq_ignore_ascii_case(b"host")
        || name.eq_ignore_ascii_case(b"x-forwarded-client-cert")
}

/// Whether this header frames a message, or concerns only the connection that carries it.
pub fn frames(name: &[u8]) -> bool {
    const NAMES: [&[u8]; 9] = [
        b"connection",
        b"content-length",
        b"expect",
        b"keep-alive",
        b"proxy-connection",
        b"te",
        b"trailer",
        b"transfer-encoding",
        b"upgrade",
    ];
    NAMES.iter().any(|it| it.eq_ignore_ascii_case(name))
}

codec! { struct Answer { provider, outcome } }

codec! { enum Outcome { Allowed(edits), Denied(denial), Failed(reason), Unusable(reason) } }

codec! { struct Edits { request, response } }

codec! { struct Edit { name, value, action } }

codec! { enum EditAction { Append, AddIfAbsent, Set, SetIfPresent, Remove } }

codec! {
    struct Denial { status, headers, body } check |it| {
        !it.headers.iter().any(|(name, _)| is_reserved(name.as_ref()))
    }
}
