//! The flags of the tools.

use culvert_results::compare::{Limits, Setting, TooClose};

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Export")]
pub(crate) struct ToolFlags {
    /// Write a CSV file with a row for each run; - is standard output
    #[arg(long, value_name = "path", default_value = "")]
    pub(super) csv: String,
    /// Write a CSV file with a row for each interval of time
    #[arg(long, value_name = "path", default_value = "")]
    pub(super) timeline_csv: String,
    /// Write a CSV file with a row for each endpoint of a mix or a merge
    #[arg(long, value_name = "path", default_value = "")]
    pub(crate) endpoints_csv: String,
    /// Write an HdrHistogram interval log of latency from the schedule
    #[arg(long, value_name = "path", default_value = "")]
    pub(super) hdr_log: String,
    /// Write an HdrHistogram interval log of service time
    #[arg(long, value_name = "path", default_value = "")]
    pub(super) service_hdr_log: String,
    /// Exit with 3 if a run is worse than the first by more than this: 10%, or a list such as p99=10%,p50=200us,qps=5%,errors=1%; may be repeated
    #[arg(long, value_name = "limits", help_heading = "compare")]
    pub(crate) max_regression: Vec<Limits>,
    /// Let -max-regression judge runs that differ in these: target, protocol, method, payload, rate, workers, pacing, mix, checks
    #[arg(
        long,
        value_name = "settings",
        value_delimiter = ',',
        help_heading = "compare"
    )]
    pub(super) allow_different: Vec<Setting>,
    /// What -max-regression does when noise could put a figure on either side of its limit: go by the median, fail or pass
    #[arg(
        long,
        value_name = "outcome",
        default_value = "median",
        help_heading = "compare"
    )]
    pub(super) too_close: TooClose,
    /// Write the comparison as Markdown, for a pull request
    #[arg(
        long,
        value_name = "path",
        default_value = "",
        help_heading = "compare"
    )]
    pub(super) markdown: String,
    /// Write each limit of -max-regression as a test case, in JUnit's XML
    #[arg(
        long,
        value_name = "path",
        default_value = "",
        help_heading = "compare"
    )]
    pub(super) junit: String,
    /// Send the rest of the input even after the peer has closed its side
    #[arg(long, help_heading = "nc")]
    pub(super) nc_dont_stop_on_eof: bool,
}
