//! Characters that look like a space or like nothing, as text pasted from a web page has them.

/// The character's code point and name, if it is one of them.
pub(crate) fn describe(character: char) -> Option<String> {
    name(character).map(|name| format!("U+{:04X} ({name})", u32::from(character)))
}

/// The byte offset of the first of them in `text`.
pub(crate) fn find(text: &str) -> Option<usize> {
    all(text).next()
}

/// The first that stands, in an unquoted value, where YAML would have taken a space for syntax.
pub(crate) fn find_in_place_of_space(scalar: &str) -> Option<usize> {
    all(scalar).find(|&at| {
        let (before, after) = scalar.split_at(at);
        let after = after.trim_start_matches(|c| c == ' ' || name(c).is_some());
        matches!(before, "" | "-" | "---")
            || before.ends_with([':', ' '])
            || after.is_empty()
            || after.starts_with('#')
    })
}

fn all(text: &str) -> impl Iterator<Item = usize> {
    let text = if text.is_ascii() { "" } else { text };
    (text.char_indices()).filter_map(|(at, character)| name(character).map(|_| at))
}

fn name(character: char) -> Option<&'static str> {
    Some(match character {
        '\u{a0}' => "no-break space",
        '\u{202f}' => "narrow no-break space",
        '\u{3000}' => "ideographic space",
        '\u{1680}' | '\u{2000}'..='\u{200a}' | '\u{205f}' => "typographic space",
        '\u{200b}' => "zero-width space",
        '\u{feff}' => "byte-order mark",
        '\u{200c}' => "zero-width non-joiner",
        '\u{200d}' => "zero-width joiner",
        '\u{2060}' => "word joiner",
        '\u{ad}' => "soft hyphen",
        '\u{85}' | '\u{2028}' | '\u{2029}' => "line or paragraph separator",
        '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => {
            "mark of text direction"
        }
        _ => return None,
    })
}
