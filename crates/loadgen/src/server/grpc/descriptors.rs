//! The definitions of the services, as protoc would describe them to a client.

use prost_types::field_descriptor_proto::{Label, Type};
use prost_types::{
    DescriptorProto, EnumDescriptorProto, EnumValueDescriptorProto, FieldDescriptorProto,
    FileDescriptorProto, MethodDescriptorProto, OneofDescriptorProto, ServiceDescriptorProto,
};

use crate::grpc::health::ServingStatus;

pub(super) fn files() -> [FileDescriptorProto; 4] {
    [ping(), health(), reflection("v1"), reflection("v1alpha")]
}

fn ping() -> FileDescriptorProto {
    let fields = [
        ("seq", Type::Int64),
        ("ts", Type::Int64),
        ("payload", Type::String),
        ("delayNanos", Type::Int64),
    ];
    let messages = vec![message(
        "PingMessage",
        fields.map(|(name, kind)| field(name, kind)),
    )];
    let methods = vec![method("Ping", "PingMessage", "PingMessage")];
    file("ping.proto", "fgrpc", messages, "PingServer", methods)
}

fn health() -> FileDescriptorProto {
    let values = ServingStatus::ALL.map(|status| EnumValueDescriptorProto {
        name: Some(status.name().into()),
        number: Some(status.into()),
        options: None,
    });
    let status = FieldDescriptorProto {
        r#type: Some(Type::Enum.into()),
        ..nested("status", "HealthCheckResponse.ServingStatus")
    };
    let mut response = message("HealthCheckResponse", [status]);
    response.enum_type = vec![EnumDescriptorProto {
        name: Some("ServingStatus".into()),
        value: values.into(),
        ..Default::default()
    }];
    let messages = vec![
        message("HealthCheckRequest", [field("service", Type::String)]),
        response,
    ];
    let [check, mut watch] =
        ["Check", "Watch"].map(|name| method(name, "HealthCheckRequest", "HealthCheckResponse"));
    watch.server_streaming = Some(true);
    file(
        "grpc/health/v1/health.proto",
        "grpc.health.v1",
        messages,
        "Health",
        vec![check, watch],
    )
}

fn reflection(version: &str) -> FileDescriptorProto {
    let text = |name| field(name, Type::String);
    let questions = [
        text("file_by_filename"),
        text("file_containing_symbol"),
        nested("file_containing_extension", "ExtensionRequest"),
        text("all_extension_numbers_of_type"),
        text("list_services"),
    ];
    let answers = [
        nested("file_descriptor_response", "FileDescriptorResponse"),
        nested("all_extension_numbers_response", "ExtensionNumberResponse"),
        nested("list_services_response", "ListServiceResponse"),
        nested("error_response", "ErrorResponse"),
    ];
    let request = message("ServerReflectionRequest", [text("host")]);
    let response = message(
        "ServerReflectionResponse",
        [
            text("valid_host"),
            nested("original_request", "ServerReflectionRequest"),
        ],
    );
    let messages = vec![
        with_oneof(request, "message_request", 3, questions),
        with_oneof(response, "message_response", 4, answers),
        message(
            "ExtensionRequest",
            [
                text("containing_type"),
                field("extension_number", Type::Int32),
            ],
        ),
        message(
            "FileDescriptorResponse",
            [repeated(field("file_descriptor_proto", Type::Bytes))],
        ),
        message(
            "ExtensionNumberResponse",
            [
                text("base_type_name"),
                repeated(field("extension_number", Type::Int32)),
            ],
        ),
        message(
            "ListServiceResponse",
            [repeated(nested("service", "ServiceResponse"))],
        ),
        message("ServiceResponse", [text("name")]),
        message(
            "ErrorResponse",
            [field("error_code", Type::Int32), text("error_message")],
        ),
    ];
    let mut info = method(
        "ServerReflectionInfo",
        "ServerReflectionRequest",
        "ServerReflectionResponse",
    );
    (info.client_streaming, info.server_streaming) = (Some(true), Some(true));
    let name = format!("grpc/reflection/{version}/reflection.proto");
    file(
        &name,
        &format!("grpc.reflection.{version}"),
        messages,
        "ServerReflection",
        vec![info],
    )
}

/// A file with one service. The names of types are qualified with the package here.
fn file(
    name: &str,
    package: &str,
    mut messages: Vec<DescriptorProto>,
    service: &str,
    mut methods: Vec<MethodDescriptorProto>,
) -> FileDescriptorProto {
    let in_fields = messages
        .iter_mut()
        .flat_map(|message| &mut message.field)
        .map(|field| &mut field.type_name);
    let in_methods = methods
        .iter_mut()
        .flat_map(|method| [&mut method.input_type, &mut method.output_type]);
    for name in in_fields.chain(in_methods).flatten() {
        *name = format!(".{package}.{name}");
    }
    FileDescriptorProto {
        name: Some(name.into()),
        package: Some(package.into()),
        message_type: messages,
        service: vec![ServiceDescriptorProto {
            name: Some(service.into()),
            method: methods,
            options: None,
        }],
        syntax: Some("proto3".into()),
        ..Default::default()
    }
}

fn method(name: &str, input: &str, output: &str) -> MethodDescriptorProto {
    MethodDescriptorProto {
        name: Some(name.into()),
        input_type: Some(input.into()),
        output_type: Some(output.into()),
        ..Default::default()
    }
}

/// A message whose fields are numbered from 1.
fn message(name: &str, fields: impl IntoIterator<Item = FieldDescriptorProto>) -> DescriptorProto {
    DescriptorProto {
        name: Some(name.into()),
        field: numbered(1, fields).collect(),
        ..Default::default()
    }
}

fn with_oneof(
    mut message: DescriptorProto,
    name: &str,
    first_number: i32,
    fields: impl IntoIterator<Item = FieldDescriptorProto>,
) -> DescriptorProto {
    message.oneof_decl = vec![OneofDescriptorProto {
        name: Some(name.into()),
        options: None,
    }];
    message.field.extend(
        numbered(first_number, fields).map(|field| FieldDescriptorProto {
            oneof_index: Some(0),
            ..field
        }),
    );
    message
}

fn numbered(
    first: i32,
    fields: impl IntoIterator<Item = FieldDescriptorProto>,
) -> impl Iterator<Item = FieldDescriptorProto> {
    (first..)
        .zip(fields)
        .map(|(number, field)| FieldDescriptorProto {
            number: Some(number),
            ..field
        })
}

fn field(name: &str, kind: Type) -> FieldDescriptorProto {
    FieldDescriptorProto {
        name: Some(name.into()),
        label: Some(Label::Optional.into()),
        r#type: Some(kind.into()),
        ..Default::default()
    }
}

fn nested(name: &str, type_name: &str) -> FieldDescriptorProto {
    FieldDescriptorProto {
        type_name: Some(type_name.into()),
        ..field(name, Type::Message)
    }
}

fn repeated(field: FieldDescriptorProto) -> FieldDescriptorProto {
    FieldDescriptorProto {
        label: Some(Label::Repeated.into()),
        ..field
    }
}
