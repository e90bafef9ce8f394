//! gRPC calls to istiod, for both xDS and certificates.

mod call;
mod connect;
mod endpoint;
mod error;

use std::collections::BTreeMap;

use prost_types::value::Kind;
use prost_types::{ListValue, Struct};
use serde_json::Value;

pub(crate) use self::call::Responses;
pub use self::endpoint::{Address, Endpoint, Roots, Token};
pub(crate) use self::error::CallError;

/// A JSON object as `google.protobuf.Struct`.
pub(crate) fn structure(fields: impl IntoIterator<Item = (String, Value)>) -> Struct {
    let fields = fields.into_iter().map(|(key, json)| (key, value(json)));
    Struct {
        fields: BTreeMap::from_iter(fields),
    }
}

fn value(json: Value) -> prost_types::Value {
    let kind = match json {
        Value::Null => Kind::NullValue(0),
        Value::Bool(flag) => Kind::BoolValue(flag),
        Value::Number(number) => Kind::NumberValue(number.as_f64().unwrap_or_default()),
        Value::String(text) => Kind::StringValue(text),
        Value::Array(items) => Kind::ListValue(ListValue {
            values: items.into_iter().map(value).collect(),
        }),
        Value::Object(fields) => Kind::StructValue(structure(fields)),
    };
    prost_types::Value { kind: Some(kind) }
}
