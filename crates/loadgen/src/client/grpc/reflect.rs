//! Turning `-payload`'s JSON into a method's request, with types from the server's reflection.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use http::Uri;
use http::uri::PathAndQuery;
use prost::Message;
use prost_reflect::prost_types::FileDescriptorProto;
use prost_reflect::{DescriptorPool, DynamicMessage};

use super::{Call, Client, Setup, decode};
use crate::client::{Cause, Failure, Target};
use crate::grpc::reflection::{
    MessageRequest, MessageResponse, ServerReflectionRequest, ServerReflectionResponse, V1_PATH,
    V1ALPHA_PATH,
};
use crate::grpc::{self, Status};

/// Far more than any service imports. They end the dialogue with a server that invents files.
const MAX_FILES: usize = 1000;
const MAX_BYTES: usize = 64 << 20;

/// The encoded request for `service`'s `method`.
async fn request(
    client: &Client,
    target: &Target,
    service: &str,
    method: &str,
) -> anyhow::Result<Vec<u8>> {
    let pool = types(client, target, service).await;
    let pool = pool.with_context(|| format!("cannot get the types of {service} by reflection"))?;
    let found = pool.get_service_by_name(service);
    let found = found.with_context(|| format!("the server does not describe {service}"))?;
    let Some(method) = found.methods().find(|found| found.name() == method) else {
        let names: Vec<_> = found.methods().map(|m| m.name().to_owned()).collect();
        bail!("{service} has no method {method:?}; it has {names:?}");
    };
    ensure!(
        !method.is_client_streaming() && !method.is_server_streaming(),
        "{} streams; -grpc-method takes a unary method",
        method.full_name()
    );
    let (json, _, is_malformed) = encoding_rs::UTF_8.decode(&target.payload);
    ensure!(!is_malformed, "the payload is not UTF-8 text, so not JSON");
    let json = Some(json.trim()).filter(|json| !json.is_empty());
    let mut json = serde_json::Deserializer::from_str(json.unwrap_or("{}"));
    let message = DynamicMessage::deserialize(method.input(), &mut json)
        .and_then(|message| json.end().map(|()| message))
        .with_context(|| format!("the payload is not JSON for {}", method.input().full_name()))?;
    Ok(message.encode_to_vec())
}

/// The file that defines `service`, and all that it imports.
async fn types(client: &Client, target: &Target, service: &str) -> anyhow::Result<DescriptorPool> {
    let (mut files, mut bytes) = (BTreeMap::new(), 0);
    let mut question = MessageRequest::FileContainingSymbol(service.to_owned());
    let mut path = V1_PATH;
    for _ in 0..MAX_FILES {
        let answer = match target.timed(ask(client, path, question.clone())).await {
            Err(failure)
                if path == V1_PATH
                    && failure.cause == Cause::Status(Status::UNIMPLEMENTED as u8) =>
            {
                path = V1ALPHA_PATH;
                continue;
            }
            answer => answer?,
        };
        let encoded = match answer {
            Some(MessageResponse::Files(answer)) => answer.file_descriptor_proto,
            Some(MessageResponse::Error(error)) => {
                bail!("the server says {:?}", error.error_message)
            }
            _ => bail!("the server's answer holds no file"),
        };
        for file in encoded {
            bytes += file.len();
            let file = FileDescriptorProto::decode(&*file)?;
            files.insert(file.name().to_owned(), file);
        }
        ensure!(bytes <= MAX_BYTES, "the files are larger than 64 MiB");
        let mut imports = files.values().flat_map(|file| &file.dependency);
        let Some(missing) = imports.find(|name| !files.contains_key(*name)) else {
            supply_imports(&mut files);
            let mut pool = DescriptorPool::new();
            pool.add_file_descriptor_protos(files.into_values())?;
            return Ok(pool);
        };
        question = MessageRequest::FileByFilename(missing.clone());
    }
    bail!("its imports were still missing after {MAX_FILES} questions")
}

/// Node.js sends all the files that are needed, but none lists its imports. Each then imports the rest.
fn supply_imports(files: &mut BTreeMap<String, FileDescriptorProto>) {
    if files.len() <= MAX_FILES && files.values().all(|file| file.dependency.is_empty()) {
        let names = Vec::from_iter(files.keys().cloned());
        for (name, file) in files {
            file.dependency = Vec::from_iter(names.iter().filter(|it| *it != name).cloned());
        }
    }
}

/// Reflection is a stream, but one question on it gets one answer, just like a unary call.
async fn ask(
    client: &Client,
    path: &'static str,
    question: MessageRequest,
) -> Result<Option<MessageResponse>, Failure> {
    let mut head = client.setup.head.clone();
    let mut parts = head.uri().clone().into_parts();
    parts.path_and_query = Some(PathAndQuery::from_static(path));
    *head.uri_mut() = Uri::from_parts(parts).expect("only the path has changed");
    let request = grpc::encode(&ServerReflectionRequest {
        host: String::new(),
        question: Some(question),
    });
    let response: ServerReflectionResponse = decode(client.unary(&head, &request).await?)?;
    Ok(response.answer)
}

impl Setup {
    /// For a custom method: asks the server for its types, and encodes the payload.
    pub(crate) async fn reflect(self: &Arc<Self>, target: &Target) -> anyhow::Result<()> {
        if let Call::Custom(service, method) = &self.call {
            let client = Client::new(self.clone(), target.channel());
            let request = request(&client, target, service, method).await?;
            self.request
                .get_or_init(|| grpc::frame(&request, self.gzip));
        }
        Ok(())
    }
}
