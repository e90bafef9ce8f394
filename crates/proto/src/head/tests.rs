//! Lookups and edits.

use super::*;

fn head(fields: &[(&str, &str)]) -> Head {
    let mut head = Head::default();
    for (name, value) in fields {
        head.append(name.as_bytes(), value.as_bytes()).unwrap();
    }
    head
}

#[test]
fn names_match_in_any_case_and_keep_their_own() {
    let mut edited = head(&[("A", "1"), ("X-Tag", " a, b\t"), ("B", ""), ("x-TAG", ",c")]);
    assert_eq!(edited.get("x-tag"), Some(&b"a, b"[..]));
    assert!(edited.tokens("x-tag").eq([b"a", b"b", b"c"]));
    assert!(edited.contains("b") && !edited.contains("c") && !edited.contains("absent"));
    assert!(!edited.has_only("x-tag", "a, b"));

    edited.set(b"x-tag", b"d").unwrap();
    assert!(edited.has_only("x-tag", "D"));
    assert!(edited.remove("a") && !edited.remove("a"));
    assert_eq!(edited, head(&[("X-Tag", "d"), ("B", "")]));
}

#[test]
fn a_joined_field_stays_sensitive() {
    let mut head = head(&[("cookie", "a=1")]);
    head.append_sensitive(b"cookie", b"b=2").unwrap();
    head.set(b"cookie", b"a=1; b=2").unwrap();
    assert!(head.fields().map(|field| field.is_sensitive).eq([true]));
}

#[test]
fn text_that_could_start_another_line_is_refused() {
    let mut edited = head(&[("a", "1")]);
    assert_eq!(edited.append(b"", b"1"), Err(Invalid::Name));
    assert_eq!(edited.append(b"b: c", b"1"), Err(Invalid::Name));
    for value in [&b"1\r\nb: 2"[..], b"1\n", b"\0"] {
        assert_eq!(edited.append(b"b", value), Err(Invalid::Value));
        assert_eq!(edited.set(b"a", value), Err(Invalid::Value));
    }
    assert_eq!(edited.set_method(b"GET /"), Err(Invalid::Method));
    assert_eq!(edited.set_target(b"/ HTTP/1.1"), Err(Invalid::Target));
    assert_eq!(edited, head(&[("a", "1")]));
}

#[test]
fn a_copy_replaces_all_that_was_there() {
    let request = Request::post("http://app/a?b?c").header("host", "other");
    let request = Head::from(request.body(()).unwrap());
    assert_eq!(request.host(), Some(&b"app"[..]));
    assert_eq!(
        (request.path(), request.query()),
        (&b"/a"[..], Some(&b"b?c"[..]))
    );
    let mut copy = head(&[("earlier", "1")]);
    copy.clone_from(&request);
    assert!(copy == request && copy.contains("host"));
    copy.clear();
    assert_eq!(copy, Head::default());
}
