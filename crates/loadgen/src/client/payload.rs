//! The message of a gRPC or WebSocket call, with its placeholders.

use bytes::Bytes;

use crate::cli::Flags;
use crate::mix::{Context, Cursor, Data, Row, Template};

pub(super) struct Payload {
    template: Template,
    data: Option<Data>,
    cursor: Cursor,
}

impl Payload {
    pub(super) fn new(flags: &Flags, text: &Bytes) -> anyhow::Result<Self> {
        let mut placeholders = flags.placeholders();
        placeholders.keeps_uuid = flags.grpc.grpc;
        Ok(Self {
            template: placeholders.parse(text, Context::Body, "the payload")?,
            data: flags.mix.read_data(&placeholders)?,
            cursor: Cursor::default(),
        })
    }

    pub(super) fn next(&self) -> Bytes {
        let row = self.data.as_ref().map(|data| data.next(&self.cursor, 0));
        self.template.render(row.unwrap_or_default())
    }

    pub(super) fn varies(&self) -> bool {
        self.template.fixed().is_none()
    }

    /// What each row of `-data` gives, or without that the one payload.
    pub(super) fn each(&self) -> impl Iterator<Item = Bytes> {
        let only = self
            .data
            .is_none()
            .then(|| self.template.render(Row::default()));
        (self
            .data
            .iter()
            .flat_map(|data| self.template.render_all(data)))
        .chain(only)
    }
}
