//! The flags of a mix, its data and its checks.

use super::checks::{Checks, JsonCheck, Statuses};
use super::data::{Data, Selection};
use super::template::Placeholders;
use crate::input;

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Mix and checks")]
pub(crate) struct MixFlags {
    /// Send the requests in this file: vegeta's text or JSON lines, a list of URLs, or HAR
    #[arg(long, value_name = "path", default_value = "")]
    pub(crate) targets: String,
    /// Take only these hosts' requests from a HAR file; needed if it has several
    #[arg(long, value_name = "hosts", value_delimiter = ',')]
    pub(crate) har_hosts: Vec<String>,
    /// Fill each {column} of the URL, headers and body from a row of this CSV file
    #[arg(long, value_name = "path", default_value = "")]
    pub(crate) data: String,
    /// How rows are taken: sequential or random
    #[arg(long, value_name = "order", default_value = "sequential")]
    data_order: DataOrder,
    /// The seed of the random order
    #[arg(long, value_name = "number", default_value = "0")]
    data_seed: u64,
    /// Take only every nth row, from the ith on, so that n generators share the file
    #[arg(long, value_name = "i/n", default_value = "1/1", value_parser = part)]
    data_part: [u64; 2],
    /// Count only these HTTP statuses as success, such as 200,404 or 2xx
    #[arg(long, value_name = "list")]
    expect_status: Vec<Statuses>,
    /// Fail a call whose reply lacks this text; may be repeated
    #[arg(long, value_name = "text")]
    expect_body: Vec<String>,
    /// Fail a call unless this holds in its JSON reply: '$.id', '$.state=="ok"', '!$.errors'; may be repeated
    #[arg(long, value_name = "check")]
    expect_json: Vec<JsonCheck>,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
enum DataOrder {
    Sequential,
    Random,
}

impl MixFlags {
    pub(crate) fn is_random(&self) -> bool {
        self.data_order == DataOrder::Random
    }

    pub(crate) fn checks(&self) -> anyhow::Result<Checks> {
        let mut checks = Checks::default();
        self.expect_status
            .iter()
            .for_each(|it| checks.add_statuses(it));
        self.expect_json
            .iter()
            .for_each(|it| checks.add_json(it.clone()));
        for text in &self.expect_body {
            checks.add_text(text)?;
        }
        Ok(checks)
    }

    /// The columns of `-data` that `placeholders` name, if that is given.
    pub(crate) fn read_data(&self, placeholders: &Placeholders) -> anyhow::Result<Option<Data>> {
        let path = &self.data;
        if path.is_empty() {
            return Ok(None);
        }
        anyhow::ensure!(
            !path.starts_with(['{', '[']),
            "-data names a CSV file; give a message or a body in -payload"
        );
        let [part, of] = self.data_part;
        let selection = Selection {
            seed: self.is_random().then_some(self.data_seed),
            first: part - 1,
            step: of,
        };
        let data = Data::parse(path, &input::text(path)?, &placeholders.columns)?;
        anyhow::ensure!(
            !(data.has_uuid_column && placeholders.has_made_uuid),
            "{{uuid}} is a random one, but {path} has such a column; write {{UUID}} for the column, or rename it"
        );
        anyhow::ensure!(
            part <= data.rows().len() as u64,
            "{path} has no row for -data-part {part}/{of}"
        );
        Ok(Some(data.selected(selection)))
    }
}

fn part(text: &str) -> Result<[u64; 2], &'static str> {
    let numbers = text
        .split_once('/')
        .map(|(part, of)| (part.parse(), of.parse()));
    match numbers {
        Some((Ok(part), Ok(of))) if (1..=of).contains(&part) => Ok([part, of]),
        _ => Err("expected a part such as 2/10, counted from 1"),
    }
}
