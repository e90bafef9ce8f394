//! A service's types from the server's reflection.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use http::Uri;
use http::uri::PathAndQuery;
use prost::Message;
use prost_reflect::DescriptorPool;
use prost_reflect::prost_types::FileDescriptorProto;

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
    /// For a custom method that no file describes: asks the server for its types.
    pub(crate) async fn reflect(self: &Arc<Self>, target: &Target) -> anyhow::Result<()> {
        if let (Call::Custom(wanted), None) = (&self.call, self.method.get()) {
            let (client, service) = (Client::new(self.clone(), target.channel()), &wanted.service);
            let types = types(&client, target, service).await.with_context(|| {
                format!("cannot get the types of {service} by reflection, in place of -proto or -protoset")
            })?;
            let _ = self.method.set(wanted.resolve(&types)?);
        }
        Ok(())
    }
}
