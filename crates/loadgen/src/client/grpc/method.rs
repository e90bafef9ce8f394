//! A method of the user's own service, and the messages that a call sends to it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use prost::Message;
use prost_reflect::{DescriptorPool, DynamicMessage, MessageDescriptor};
use serde_json::Value;

use crate::cli::Flags;
use crate::client::meter::Limits;
use crate::client::payload::Payload;
use crate::client::{Cause, Failure};
use crate::grpc;

/// What the flags say of a method, before its types are known.
pub(crate) struct Wanted {
    /// `package.Service`.
    pub(super) service: String,
    name: String,
    payload: Payload,
    /// Whether the payload has values from the environment, which an error must not quote.
    is_secret: bool,
    gzip: bool,
    pub(super) limits: Limits,
    pub(super) interval: Duration,
    /// One that was given, of the flags that only a stream has a use for.
    stream_flag: Option<&'static str>,
}

impl Wanted {
    pub(super) fn new(flags: &Flags, payload: &[u8]) -> anyhow::Result<Self> {
        let full = &flags.grpc.grpc_method;
        let parts = full.trim_start_matches('/').split_once('/');
        let (service, name) = parts.with_context(|| {
            format!("the method {full:?} must have the form package.Service/Method")
        })?;
        let (json, _, is_malformed) = encoding_rs::UTF_8.decode(payload);
        ensure!(!is_malformed, "the payload is not UTF-8 text, so not JSON");
        let json = Some(json.trim())
            .filter(|json| !json.is_empty())
            .unwrap_or("{}");
        Ok(Self {
            service: service.to_owned(),
            name: name.to_owned(),
            payload: Payload::new(flags, &json.to_owned().into())?,
            is_secret: json.contains("{env:"),
            gzip: flags.grpc.grpc_compression,
            limits: Limits::new(&flags.stream),
            interval: flags.stream.stream_interval,
            stream_flag: flags.stream.any_given(),
        })
    }

    pub(super) fn path(&self) -> String {
        format!("/{}/{}", self.service, self.name)
    }

    /// Finds the method in `types`, and checks every message that it may be sent.
    pub(super) fn resolve(&self, types: &DescriptorPool) -> anyhow::Result<Method> {
        let Self { service, name, .. } = self;
        let Some(found) = types.get_service_by_name(service) else {
            let names = Vec::from_iter(types.services().map(|it| it.full_name().to_owned()));
            bail!("the types do not describe {service}; they have {names:?}");
        };
        let Some(found) = found.methods().find(|found| found.name() == name) else {
            let names = Vec::from_iter(found.methods().map(|it| it.name().to_owned()));
            bail!("{service} has no method {name:?}; it has {names:?}");
        };
        let mut method = Method {
            input: found.input(),
            sends_stream: found.is_client_streaming(),
            receives_stream: found.is_server_streaming(),
            messages: Arc::default(),
            turn: AtomicUsize::new(0),
        };
        if let Some(flag) = self.stream_flag.filter(|_| !method.is_stream()) {
            bail!("{flag} has no effect, since {name} is a unary method");
        }
        ensure!(
            method.sends_stream || self.interval.is_zero(),
            "-stream-interval has no effect, since {name} takes one message"
        );
        for (row, json) in (1..).zip(self.payload.each()) {
            let input = method.input.full_name();
            method.messages = match method.encode(&json, self.gzip) {
                Ok(messages) => messages,
                Err(_) if self.is_secret => {
                    bail!("the payload, with its variables, is not JSON for {input}")
                }
                Err(_) if row > 1 => {
                    bail!("with row {row} of -data, the payload is not JSON for {input}")
                }
                Err(error) => bail!("the payload is not JSON for {input}: {error}"),
            };
            ensure!(
                !method.messages.is_empty(),
                "the payload is an array of no messages"
            );
        }
        Ok(method)
    }
}

pub(super) struct Method {
    input: MessageDescriptor,
    pub(super) sends_stream: bool,
    pub(super) receives_stream: bool,
    /// Framed, for a payload that is the same for every call.
    messages: Arc<[Bytes]>,
    turn: AtomicUsize,
}

impl Method {
    pub(super) fn is_stream(&self) -> bool {
        self.sends_stream || self.receives_stream
    }

    /// The framed messages of the next call.
    pub(super) fn messages(&self, wanted: &Wanted) -> Result<Arc<[Bytes]>, Failure> {
        if !wanted.payload.varies() {
            return Ok(self.messages.clone());
        }
        let encoded = self.encode(&wanted.payload.next(), wanted.gzip);
        encoded.map_err(|_| Failure::new(Cause::Protocol, "the payload is not JSON for the method"))
    }

    /// The message of the next call of a method that takes one. Calls go through an array in turn.
    pub(super) fn message(&self, wanted: &Wanted) -> Result<Bytes, Failure> {
        if let ([only], false) = (&self.messages[..], wanted.payload.varies()) {
            return Ok(only.clone());
        }
        let messages = self.messages(wanted)?;
        Ok(messages[self.turn.fetch_add(1, Ordering::Relaxed) % messages.len()].clone())
    }

    fn encode(&self, json: &[u8], gzip: bool) -> serde_json::Result<Arc<[Bytes]>> {
        let is_list = matches!(
            self.input.full_name(),
            "google.protobuf.ListValue" | "google.protobuf.Value"
        );
        let values = match serde_json::from_slice(json)? {
            Value::Array(values) if !is_list => values,
            value => vec![value],
        };
        let framed = values.into_iter().map(|value| {
            let message = DynamicMessage::deserialize(self.input.clone(), value)?;
            Ok(grpc::frame(&message.encode_to_vec(), gzip))
        });
        framed.collect()
    }
}
