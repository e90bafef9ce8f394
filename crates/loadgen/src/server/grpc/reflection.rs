//! Answers to reflection questions.

use std::sync::LazyLock;

use prost::Message;
use prost_types::FileDescriptorProto;

use super::descriptors;
use crate::grpc::Status;
use crate::grpc::reflection::{
    ErrorResponse, ExtensionNumberResponse, FileDescriptorResponse, ListServiceResponse,
    MessageRequest, MessageResponse, ServerReflectionRequest, ServerReflectionResponse,
    ServiceResponse,
};

static FILES: LazyLock<[FileDescriptorProto; 4]> = LazyLock::new(descriptors::files);

pub(super) fn answer(request: ServerReflectionRequest) -> ServerReflectionResponse {
    let encoded = |file: &FileDescriptorProto| {
        MessageResponse::Files(FileDescriptorResponse {
            file_descriptor_proto: vec![file.encode_to_vec()],
        })
    };
    let containing = |symbol: &str| FILES.iter().find(|file| defines(file, symbol));
    let answer = match &request.question {
        Some(MessageRequest::ListServices(_)) => Some(MessageResponse::Services(services())),
        Some(MessageRequest::FileByFilename(name)) => {
            FILES.iter().find(|file| file.name() == name).map(encoded)
        }
        Some(MessageRequest::FileContainingSymbol(symbol)) => containing(symbol).map(encoded),
        Some(MessageRequest::AllExtensionNumbersOfType(name)) => containing(name).map(|_| {
            MessageResponse::ExtensionNumbers(ExtensionNumberResponse {
                base_type_name: name.clone(),
                extension_number: Vec::new(),
            })
        }),
        Some(MessageRequest::FileContainingExtension(_)) | None => None,
    };
    let not_found = || {
        MessageResponse::Error(ErrorResponse {
            error_code: Status::NOT_FOUND as i32,
            error_message: "not found".to_owned(),
        })
    };
    ServerReflectionResponse {
        valid_host: request.host.clone(),
        answer: Some(answer.unwrap_or_else(not_found)),
        original_request: Some(request),
    }
}

fn services() -> ListServiceResponse {
    let names = FILES.iter().flat_map(|file| {
        file.service
            .iter()
            .map(|service| format!("{}.{}", file.package(), service.name()))
    });
    ListServiceResponse {
        service: names.map(|name| ServiceResponse { name }).collect(),
    }
}

/// Whether `symbol` is a service or message of `file`, or one of their members.
fn defines(file: &FileDescriptorProto, symbol: &str) -> bool {
    let Some(name) = symbol
        .strip_prefix(file.package())
        .and_then(|rest| rest.strip_prefix('.'))
    else {
        return false;
    };
    let (outer, member) = name
        .split_once('.')
        .map_or((name, None), |(outer, member)| (outer, Some(member)));
    let in_service = file.service.iter().any(|service| {
        service.name() == outer
            && member
                .is_none_or(|member| service.method.iter().any(|method| method.name() == member))
    });
    in_service
        || file.message_type.iter().any(|message| {
            let fields = message.field.iter().map(|field| field.name());
            let mut members = fields.chain(message.enum_type.iter().map(|inner| inner.name()));
            message.name() == outer
                && member.is_none_or(|member| members.any(|name| name == member))
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn symbols_lead_to_their_file() {
        let file = |symbol| {
            FILES
                .iter()
                .find(|file| defines(file, symbol))
                .map(|file| file.name())
        };
        assert_eq!(file("fgrpc.PingServer.Ping"), Some("ping.proto"));
        assert_eq!(
            file("grpc.health.v1.HealthCheckResponse.ServingStatus"),
            Some("grpc/health/v1/health.proto")
        );
        assert_eq!(
            file("grpc.reflection.v1alpha.ServerReflection"),
            Some("grpc/reflection/v1alpha/reflection.proto")
        );
        assert_eq!(file("fgrpc.PingServer.Pong"), None);
        assert_eq!(file("fgrpc"), None);
    }

    #[test]
    fn every_type_that_a_file_names_is_in_it() {
        for file in FILES.iter() {
            let fields = file.message_type.iter().flat_map(|message| &message.field);
            let methods = file.service.iter().flat_map(|service| &service.method);
            let names = fields
                .map(|field| &field.type_name)
                .chain(methods.flat_map(|method| [&method.input_type, &method.output_type]));
            for name in names.flatten() {
                assert!(defines(file, &name[1..]), "{name}");
            }
        }
    }
}
