//! The shell and building blocks of a self-contained HTML page.
//!
//! A page has no script and loads nothing, and its content security policy keeps it so. Markup
//! comes only from templates, which escape every value: no constructor takes HTML as a string.

mod table;

use std::fmt;

use askama::Template;
pub use table::{Cell, Table};

/// Markup that is safe to place in a page. Templates include it unescaped.
#[derive(Clone, Debug, Default)]
pub struct Html(String);

impl askama::filters::HtmlSafe for Html {}

impl fmt::Display for Html {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl FromIterator<Self> for Html {
    fn from_iter<I: IntoIterator<Item = Self>>(blocks: I) -> Self {
        Self(blocks.into_iter().map(|block| block.0).collect())
    }
}

impl Html {
    /// Renders an HTML template.
    pub fn render(template: &impl Template) -> Self {
        Self(
            template
                .render()
                .expect("templates hold only values that always format"),
        )
    }

    /// A paragraph.
    pub fn paragraph(text: &str) -> Self {
        Self::render(&Block::Paragraph(text))
    }

    /// Preformatted text, such as a command.
    pub fn code(text: &str) -> Self {
        Self::render(&Block::Code(text))
    }

    /// A bulleted list.
    pub fn list(items: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self::render(&Block::List(items.into_iter().map(Into::into).collect()))
    }

    /// A box that stands out: a verdict or a warning.
    pub fn notice(tone: Tone, heading: &str, text: &str) -> Self {
        Self::render(&Block::Notice(tone, heading, text))
    }

    /// A row of headline figures.
    pub fn tiles(tiles: impl IntoIterator<Item = Tile>) -> Self {
        Self::render(&Block::Tiles(tiles.into_iter().collect()))
    }

    /// Names and their values, such as the settings of a run.
    pub fn facts(facts: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>) -> Self {
        Self::render(&Block::Facts(
            facts
                .into_iter()
                .map(|(name, value)| (name.into(), value.into()))
                .collect(),
        ))
    }

    /// Charts side by side, or stacked where the window is narrow.
    pub fn grid(blocks: impl IntoIterator<Item = impl Into<Self>>) -> Self {
        Self::render(&Block::Grid(blocks.into_iter().map(Into::into).collect()))
    }

    /// Content that stays folded under `summary` until the reader opens it.
    pub fn folded(summary: &str, content: impl Into<Self>) -> Self {
        Self::render(&Block::Folded(summary, content.into()))
    }
}

/// Whether something is good or bad news.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Tone {
    /// Neither.
    #[default]
    Plain,
    /// As hoped.
    Good,
    /// Read with care.
    Warning,
    /// Failed.
    Bad,
}

impl Tone {
    fn class(self) -> &'static str {
        match self {
            Self::Plain => "plain",
            Self::Good => "good",
            Self::Warning => "warning",
            Self::Bad => "bad",
        }
    }
}

/// A headline figure.
#[derive(Clone, Debug)]
pub struct Tile {
    label: String,
    value: String,
    note: String,
}

impl Tile {
    /// A large `value`, with `label` above it and `note` (which may be empty) below.
    pub fn new(
        label: impl Into<String>,
        value: impl Into<String>,
        note: impl Into<String>,
    ) -> Self {
        Self {
            label: label.into(),
            value: value.into(),
            note: note.into(),
        }
    }
}

#[derive(Template)]
#[template(path = "block.html")]
enum Block<'a> {
    #[template(block = "paragraph")]
    Paragraph(&'a str),
    #[template(block = "code")]
    Code(&'a str),
    #[template(block = "list")]
    List(Vec<String>),
    #[template(block = "notice")]
    Notice(Tone, &'a str, &'a str),
    #[template(block = "tiles")]
    Tiles(Vec<Tile>),
    #[template(block = "facts")]
    Facts(Vec<(String, String)>),
    #[template(block = "grid")]
    Grid(Html),
    #[template(block = "folded")]
    Folded(&'a str, Html),
    #[template(block = "heading")]
    Heading(&'a str),
}

/// A whole document; `to_string` gives its text.
#[derive(Clone, Debug, Template)]
#[template(path = "page.html")]
pub struct Page {
    program: String,
    title: String,
    subtitle: String,
    blocks: Vec<Html>,
}

impl Page {
    const STYLE: &str = include_str!("../../templates/page.css");

    /// An empty page. `program` names what wrote it, such as `meshbench 0.1.0`.
    pub fn new(
        program: impl Into<String>,
        title: impl Into<String>,
        subtitle: impl Into<String>,
    ) -> Self {
        Self {
            program: program.into(),
            title: title.into(),
            subtitle: subtitle.into(),
            blocks: Vec::new(),
        }
    }

    /// Starts a section.
    pub fn section(&mut self, heading: &str) -> &mut Self {
        self.push(Html::render(&Block::Heading(heading)))
    }

    /// Appends a chart, a table or another block.
    pub fn push(&mut self, block: impl Into<Html>) -> &mut Self {
        self.blocks.push(block.into());
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_stays_text_in_every_block() {
        let text = r#""><script>alert(1)</script>"#;
        let mut table = Table::new([text]);
        table.row([Cell::text(text).note(text), Cell::number(text)]);
        let mut page = Page::new(text, text, text);
        page.section(text)
            .push(Html::grid([
                Html::paragraph(text),
                Html::code(text),
                Html::list([text]),
            ]))
            .push(Html::notice(Tone::Bad, text, text))
            .push(Html::tiles([Tile::new(text, text, text)]))
            .push(Html::folded(text, Html::facts([(text, text)])))
            .push(table);
        let page = page.to_string();
        assert!(!page.contains("<script"));
        assert_eq!(page.matches("alert(1)").count(), 20);
    }
}
