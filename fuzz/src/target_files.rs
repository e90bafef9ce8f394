//! loadgen's target files, their placeholders, and the CSV that fills those.

use culvert_loadgen::mix::{Context, Data, Placeholders, Spec, parse_targets};

/// Reads the bytes as a target file, as a CSV file and as a template.
pub fn check(input: &[u8]) {
    let text = String::from_utf8_lossy(input).replace('\r', "");
    let read = |text: &str| {
        let summary = |it: Spec| (it.place, it.method, it.url, it.headers, it.body);
        let specs = parse_targets(text, &[]).ok()?;
        Some(Vec::from_iter(specs.into_iter().map(summary)))
    };
    let targets = read(&text);
    assert_eq!(
        read(&text.replace('\n', "\r\n")),
        targets,
        "CRLF changes the reading"
    );
    for (name, value) in targets.iter().flatten().flat_map(|it| &it.3) {
        assert!(!name.contains([':', ' ']) && !value.contains(['\r', '\n']));
    }

    fill("/{id}/{id:raw}", Context::Url, &text, |url| {
        assert!(
            url.iter()
                .all(|&byte| byte.is_ascii_graphic() && byte != b'#')
        );
    });
    fill("{id}", Context::Header, &text, |value| {
        assert!(!value.contains(&b'\n'))
    });
    fill(r#"["{id}"]"#, Context::Body, &text, |body| {
        serde_json::from_slice::<[String; 1]>(body).expect("a value stays within its string");
    });
    fill(&text, Context::Body, "id\n7", |body| {
        assert!(str::from_utf8(body).is_ok())
    });
}

/// Gives `check` what `template` becomes for each row of `csv`, if both are accepted.
fn fill(template: &str, context: Context, csv: &str, check: impl Fn(&[u8])) {
    let mut placeholders = Placeholders {
        has_data: true,
        ..Placeholders::default()
    };
    if let Ok(template) = placeholders.parse(&template.to_owned().into(), context, "")
        && let Ok(data) = Data::parse("", csv, &placeholders.columns)
    {
        template.render_all(&data).for_each(|bytes| check(&bytes));
    }
}
