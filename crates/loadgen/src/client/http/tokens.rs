//! What an event means, in a plain stream or in one of a language model's tokens: OpenAI's chat,
//! completions and responses, which vLLM and llama.cpp serve too, and Anthropic's messages.

use serde_json::Value;

use super::sse::Event;

/// The types of event that only keep a connection open.
const HEARTBEATS: [&str; 4] = ["ping", "heartbeat", "keepalive", "keep-alive"];
/// Where a chat's `delta` has what the model generated.
const GENERATED: [&str; 6] = [
    "content",
    "reasoning_content",
    "reasoning",
    "refusal",
    "tool_calls",
    "function_call",
];

#[derive(Debug, Default, PartialEq)]
pub(super) struct Meaning {
    /// Not so for a heartbeat, a role, a reason for ending or a count of tokens.
    pub(super) has_content: bool,
    pub(super) is_error: bool,
    /// Whether it shows that its stream is of tokens.
    pub(super) is_of_tokens: bool,
    /// Whether it says that the model has finished.
    pub(super) is_finish: bool,
    pub(super) input_tokens: Option<u64>,
    pub(super) output_tokens: Option<u64>,
}

impl Meaning {
    /// `is_among_tokens` tells whether an earlier event has shown the stream to be of tokens.
    pub(super) fn of(Event { name, data }: Event<'_>, is_among_tokens: bool) -> Self {
        let data = data.trim_ascii();
        let json = data
            .starts_with(b"{")
            .then(|| serde_json::from_slice(data).ok());
        let json: Value = json.flatten().unwrap_or_default();
        let kind = json["type"].as_str().unwrap_or_default();
        let is_named = |word: &str| name == word.as_bytes() || kind == word;
        let mut meaning = Self::of_tokens(&json, kind).unwrap_or_else(|| Self {
            has_content: !is_among_tokens
                && !data.is_empty()
                && data != b"[DONE]"
                && !HEARTBEATS.into_iter().any(is_named),
            is_finish: data == b"[DONE]",
            ..Self::default()
        });
        // In a feed of logs or figures, `error` is a field like any other.
        let is_alone = json.as_object().is_some_and(|object| object.len() == 1);
        let is_apis =
            is_alone || is_filled(&json["error"]["message"]) || is_filled(&json["error_type"]);
        let mut reasons = json["choices"]
            .as_array()
            .into_iter()
            .flatten()
            .map(|it| &it["finish_reason"]);
        if meaning.is_of_tokens || is_among_tokens {
            meaning.read_usage(&json, kind);
        }
        meaning.is_error = is_named("error")
            || reasons.any(|reason| reason == "error" || reason == "abort")
            || kind == "response.failed"
            || json["object"] == "error"
            || (is_filled(&json["error"]) && (is_apis || meaning.is_of_tokens || is_among_tokens));
        meaning
    }

    fn of_tokens(json: &Value, kind: &str) -> Option<Self> {
        let is_choice = |it: &Value| {
            it["delta"].is_object() || it.get("finish_reason").is_some() || it["text"].is_string()
        };
        let (has_content, is_finish) = match (json["choices"].as_array(), kind) {
            (Some(choices), _) if choices.iter().all(is_choice) || json["model"].is_string() => {
                let has_content = |it: &Value| {
                    is_filled(&it["text"])
                        || GENERATED.iter().any(|key| is_filled(&it["delta"][key]))
                };
                let is_finish = choices.iter().any(|it| is_filled(&it["finish_reason"]));
                (choices.iter().any(has_content), is_finish)
            }
            (_, "response.completed" | "response.incomplete" | "message_stop") => (false, true),
            (
                _,
                "message_start" | "message_delta" | "content_block_start" | "content_block_stop",
            ) => (false, false),
            (_, "content_block_delta") => (true, false),
            _ if kind.starts_with("response.") => (is_filled(&json["delta"]), false),
            _ => return None,
        };
        Some(Self {
            has_content,
            is_of_tokens: true,
            is_finish,
            ..Self::default()
        })
    }

    fn read_usage(&mut self, json: &Value, kind: &str) {
        let usages = [
            &json["usage"],
            &json["response"]["usage"],
            &json["message"]["usage"],
        ];
        let count = |keys: [&str; 2]| {
            usages
                .iter()
                .find_map(|it| it[keys[0]].as_u64().or(it[keys[1]].as_u64()))
        };
        self.input_tokens = count(["prompt_tokens", "input_tokens"]);
        // The first event of a message has a count that the last replaces.
        self.output_tokens =
            count(["completion_tokens", "output_tokens"]).filter(|_| kind != "message_start");
    }
}

fn is_filled(value: &Value) -> bool {
    match value {
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => !fields.is_empty(),
        Value::Null | Value::Bool(_) | Value::Number(_) => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_was_generated_is_content() {
        // Content, Error, Tokens, Finish.
        for (name, data, expected) in [
            ("", "hello", "C"),
            ("", r#"{"error":"disk full","host":"a"}"#, "C"),
            ("", r#"{"choices":["yes","no"]}"#, "C"),
            ("ping", "1", ""),
            ("error", "", "E"),
            (
                "",
                r#"{"error":"overloaded","error_type":"overloaded"}"#,
                "CE",
            ),
            ("", r#"{"error":{"message":"no"},"request_id":"1"}"#, "CE"),
            (
                "",
                r#"{"choices":[{"delta":{},"finish_reason":"abort"}]}"#,
                "ETF",
            ),
            ("", r#"{"error":{"message":"overloaded"}}"#, "CE"),
            ("", "[DONE]", "F"),
            (
                "",
                r#"{"choices":[{"delta":{"role":"assistant","content":""}}]}"#,
                "T",
            ),
            (
                "",
                r#"{"choices":[{"delta":{"reasoning_content":" "}}]}"#,
                "CT",
            ),
            ("", r#"{"choices":[{"text":"a"}]}"#, "CT"),
            (
                "",
                r#"{"choices":[{"text":"a","finish_reason":"length"}]}"#,
                "CTF",
            ),
            (
                "",
                r#"{"choices":[],"usage":{"completion_tokens":7}}"#,
                "T7",
            ),
            (
                "",
                r#"{"type":"response.output_text.delta","delta":"a"}"#,
                "CT",
            ),
            (
                "",
                r#"{"type":"response.completed","response":{"usage":{"output_tokens":3}}}"#,
                "TF3",
            ),
            (
                "",
                r#"{"type":"message_start","message":{"usage":{"output_tokens":1}}}"#,
                "T",
            ),
        ] {
            let it = Meaning::of(
                Event {
                    name: name.as_bytes(),
                    data: data.as_bytes(),
                },
                false,
            );
            let flags = [it.has_content, it.is_error, it.is_of_tokens, it.is_finish];
            let letters = "CETF".chars().zip(flags).filter(|it| it.1).map(|it| it.0);
            let tokens = it
                .output_tokens
                .map_or(String::new(), |count| count.to_string());
            assert_eq!(String::from_iter(letters) + &tokens, expected, "{data}");
        }
    }
}
