//! The id of the trace that a request belongs to.

use culvert_proto::head::Head;

/// From W3C Trace Context's `traceparent`, or else from Zipkin's `x-b3-traceid`.
pub(crate) fn trace_id(request: &Head) -> Option<&str> {
    let text = |name| str::from_utf8(request.get(name)?).ok();
    let zipkin = || text("x-b3-traceid").filter(|id| is_id(id, 16) || is_id(id, 32));
    text("traceparent").and_then(of_traceparent).or_else(zipkin)
}

fn of_traceparent(value: &str) -> Option<&str> {
    let mut parts = value.split('-');
    let [version, trace, parent, flags] = [(); 4].map(|()| parts.next().unwrap_or_default());
    // Later versions may add fields.
    let is_valid = is_hex(version, 2)
        && version != "ff"
        && (version != "00" || parts.next().is_none())
        && is_id(trace, 32)
        && is_id(parent, 16)
        && is_hex(flags, 2);
    is_valid.then_some(trace)
}

fn is_id(text: &str, digits: usize) -> bool {
    is_hex(text, digits) && text.bytes().any(|digit| digit != b'0')
}

fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && (text.bytes()).all(|it| matches!(it, b'0'..=b'9' | b'a'..=b'f'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_valid_id_is_taken() {
        let (id, zeros) = ("4bf92f3577b34da6a3ce929d0e0e4736", "0".repeat(32));
        let span = &id[..16];
        for (name, value, expected) in [
            ("traceparent", format!("00-{id}-{span}-01"), Some(id)),
            ("traceparent", format!("01-{id}-{span}-00-more"), Some(id)),
            ("traceparent", format!("00-{id}-{span}-00-more"), None),
            ("traceparent", format!("ff-{id}-{span}-01"), None),
            ("traceparent", format!("00-{zeros}-{span}-01"), None),
            ("traceparent", format!("00-{id}"), None),
            ("x-b3-traceid", span.to_owned(), Some(span)),
            ("x-b3-traceid", "a password".to_owned(), None),
        ] {
            let mut head = Head::default();
            head.append(name.as_bytes(), value.as_bytes()).unwrap();
            assert_eq!(trace_id(&head), expected, "{value}");
        }
    }
}
