//! A comparison for other programs: Markdown for a pull request, and JUnit's XML for a CI system.

use askama::Template;

use super::Comparison;
use super::noise::Standing;
use super::table::printable;

impl Comparison {
    /// The verdict, the remarks and the table, in GitHub's Markdown.
    pub fn to_markdown(&self) -> String {
        let mut text = format!("### Load tests compared: {}\n\n", self.verdict());
        for (kind, _, remark) in self.remarks() {
            text += &format!("- **{kind}:** {}\n", escape(&remark));
        }
        text += if text.ends_with("\n\n") { "" } else { "\n" };
        let line = |cells: Vec<String>| format!("| {} |\n", cells.join(" | "));
        let names = self.names.iter().map(|name| escape(name));
        text += &line(["Figure".into()].into_iter().chain(names).collect());
        text += &format!("|---|{}\n", "--:|".repeat(self.names.len()));
        for row in &self.rows {
            let cells = (0..row.cells.len()).map(|side| match escape(&self.cell(row, side)) {
                cell if self.fails(row, side) => format!("**{cell}**"),
                cell => cell,
            });
            text += &line([escape(&row.name())].into_iter().chain(cells).collect());
        }
        text
    }

    /// A test case for each limit on each candidate, and one for whether the runs can be compared.
    pub fn to_junit(&self) -> String {
        let mut cases = vec![Case {
            class: "runs".into(),
            name: "whole, valid and comparable".into(),
            outcome: (!self.obstacles.is_empty()).then_some("error"),
            message: xml_text(&self.obstacles.join(" ")),
        }];
        for side in 1..self.names.len() {
            for row in &self.rows {
                let Some(standing) = row.cells[side].standing else {
                    continue;
                };
                cases.push(Case {
                    class: xml_text(&self.names[side]),
                    name: xml_text(&row.name()),
                    outcome: match standing {
                        Standing::Unmeasured => Some("error"),
                        _ if self.fails(row, side) => Some("failure"),
                        _ => standing.is_close().then_some("skipped"),
                    },
                    message: format!("from {} to {}", row.value(0), self.cell(row, side)),
                });
            }
        }
        Junit { cases }.to_string()
    }
}

/// Names come from files and command lines, and must stay text.
fn escape(text: &str) -> String {
    let mut escaped = String::new();
    for c in printable(text).chars() {
        escaped.extend("\\`*_[]<>|&~$@#".contains(c).then_some('\\'));
        escaped.push(c);
    }
    escaped
}

/// XML cannot hold these characters, even escaped.
fn xml_text(text: &str) -> String {
    printable(text).replace(['\u{fffe}', '\u{ffff}'], " ")
}

#[derive(Template)]
#[template(path = "junit.xml")]
struct Junit {
    cases: Vec<Case>,
}

struct Case {
    class: String,
    name: String,
    /// The element that says how it did not pass.
    outcome: Option<&'static str>,
    message: String,
}

impl Junit {
    fn count(&self, outcome: &str) -> usize {
        self.cases
            .iter()
            .filter(|case| case.outcome == Some(outcome))
            .count()
    }
}
