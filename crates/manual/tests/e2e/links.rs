//! What the docs point to is there.

use std::fs;
use std::process::Command;

use crate::markdown::{pages, prose};
use crate::workspace;

/// The anchors that GitHub gives a page's headings.
fn anchors(page: &str) -> Vec<String> {
    let headings = prose(page)
        .flat_map(str::lines)
        .filter_map(|line| line.strip_prefix('#'));
    let anchor = |heading: &str| {
        let words = heading
            .trim_start_matches('#')
            .trim()
            .to_lowercase()
            .replace(' ', "-");
        words.replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "")
    };
    headings.map(anchor).collect()
}

#[test]
fn every_link_leads_somewhere_and_the_readme_lists_every_page() {
    let (readme, mut broken) = (
        fs::read_to_string(workspace().join("README.md")).unwrap(),
        Vec::new(),
    );
    for (path, page) in pages() {
        let name = path.file_name().unwrap().to_str().unwrap();
        let is_in_docs = path.parent().is_some_and(|folder| folder.ends_with("docs"));
        if is_in_docs && !readme.contains(&format!("(docs/{name})")) {
            broken.push(format!("README.md does not list {name}"));
        }
        let targets = prose(&page).flat_map(|text| text.split("](").skip(1));
        for target in targets
            .filter_map(|rest| rest.split(')').next())
            .filter(|it| !it.starts_with("http"))
        {
            let (file, anchor) = target.split_once('#').unwrap_or((target, ""));
            let file = if file.is_empty() {
                path.clone()
            } else {
                path.with_file_name(file)
            };
            let has_anchor = || {
                anchors(&fs::read_to_string(&file).unwrap())
                    .iter()
                    .any(|it| it == anchor)
            };
            if !file.exists() || !(anchor.is_empty() || has_anchor()) {
                broken.push(format!("{name}: {target}"));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn the_tests_that_the_reliability_page_names_exist() {
    let page = fs::read_to_string(workspace().join("docs/reliability.md")).unwrap();
    let code = prose(&page).flat_map(|text| text.split('`').skip(1).step_by(2));
    let is_test = |name: &&str| {
        name.matches('_').count() >= 3
            && !name.starts_with("culvert_")
            && !name.contains(char::is_uppercase)
    };
    let names = Vec::from_iter(code.filter(is_test));
    assert!(names.len() >= 20);
    for name in names {
        let search = Command::new("grep")
            .args(["-rqF", "--include=*.rs", &format!("fn {name}")])
            .arg(workspace().join("crates"))
            .status();
        assert!(search.unwrap().success(), "no test starts with {name}");
    }
}

#[test]
fn the_messages_that_the_troubleshooting_page_quotes_exist() {
    let page = fs::read_to_string(workspace().join("docs/troubleshooting.md")).unwrap();
    let mut quoted = Vec::new();
    for table in page.split("\n\n").filter(|text| text.starts_with('|')) {
        let mut rows = table.lines().map(|row| row.split('|'));
        let mut headings = rows.next().unwrap();
        if let Some(column) = headings.position(|heading| heading.ends_with(" has ")) {
            let cells = rows.filter_map(|mut row| row.nth(column));
            quoted.extend(cells.flat_map(|cell| cell.split('`').skip(1).step_by(2)));
        }
    }
    assert!(quoted.len() >= 30);
    for text in quoted {
        let search = Command::new("grep")
            .args(["-rqF", "--include=*.rs", "--exclude-dir=tests", text])
            .arg(workspace().join("crates"))
            .status();
        assert!(search.unwrap().success(), "no program says {text:?}");
    }
}
