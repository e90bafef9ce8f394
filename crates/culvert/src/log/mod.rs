//! The log: one line per event on standard output, filtered by `RUST_LOG`.

mod format;
mod output;

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context as _, Result};
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id};
use tracing::{Event, Metadata, Subscriber, info, warn};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::registry::{LookupSpan, Scope};
use tracing_subscriber::{Layer, Registry, reload};

use self::format::Format;
pub(crate) use self::output::dropped_lines;
use crate::config::Env;

/// Changes which lines are written.
#[derive(Clone)]
pub(crate) struct Filter {
    handle: reload::Handle<Targets, Registry>,
    initial: Arc<Targets>,
}

/// Writes out what is still queued when it is dropped.
pub(crate) struct FlushOnDrop(());

/// Sets up the process's log.
pub(crate) fn init(env: &Env) -> Result<(Filter, FlushOnDrop)> {
    let format = env
        .parse("LOG_FORMAT", "json or plain", Format::from_name)?
        .unwrap_or(Format::Plain);
    let default = Targets::new().with_default(LevelFilter::INFO);
    // RUST_LOG is often set for other programs, so a value that we cannot read does not stop us.
    let wanted = extend(default.clone(), env.text("RUST_LOG")?.unwrap_or_default());
    let initial = wanted.clone().unwrap_or(default);

    output::start().context("cannot start the log's thread")?;
    let (filter, handle) = reload::Layer::new(initial.clone());
    tracing::subscriber::set_global_default(Registry::default().with(filter).with(Lines(format)))?;
    if let Err(error) = wanted {
        warn!(target: "startup", error, "RUST_LOG is ignored");
    }
    Ok((
        Filter {
            handle,
            initial: Arc::new(initial),
        },
        FlushOnDrop(()),
    ))
}

/// Logs the address that a listener got. Scripts read this line to learn the port behind port 0.
pub(crate) fn listening(listener: &str, address: SocketAddr) {
    info!(target: "startup", listener, %address, "listening");
}

impl Filter {
    /// Adds `directives` to the filter in force or, with `reset`, to the one from start-up.
    pub(crate) fn change(&self, directives: &str, reset: bool) -> Result<(), String> {
        let current = self.handle.clone_current().filter(|_| !reset);
        let changed = extend(
            current.unwrap_or_else(|| (*self.initial).clone()),
            directives,
        )?;
        self.handle
            .reload(changed)
            .map_err(|error| error.to_string())
    }

    /// The filter in force, as `RUST_LOG` would give it.
    pub(crate) fn describe(&self) -> String {
        self.handle
            .with_current(|targets| targets.to_string())
            .unwrap_or_default()
    }
}

/// Applies a comma-separated list of `LEVEL` and `SCOPE=LEVEL`.
fn extend(mut targets: Targets, directives: &str) -> Result<Targets, String> {
    const MAX_SCOPES: usize = 100;
    for directive in directives
        .split(',')
        .map(str::trim)
        .filter(|directive| !directive.is_empty())
    {
        let (scope, level) = directive
            .split_once('=')
            .map_or((None, directive), |(scope, level)| (Some(scope), level));
        let level = level.parse::<LevelFilter>().ok().filter(|_| !level.is_empty()).ok_or_else(|| {
            format!("{directive:?} is not LEVEL or SCOPE=LEVEL; the levels are off, error, warn, info, debug and trace")
        })?;
        targets = match scope {
            Some(scope) => targets.with_target(scope, level),
            None => targets.with_default(level),
        };
        if targets.iter().count() > MAX_SCOPES {
            return Err(format!("more than {MAX_SCOPES} scopes; reset the filter"));
        }
    }
    Ok(targets)
}

impl Drop for FlushOnDrop {
    fn drop(&mut self) {
        output::flush();
    }
}

struct Lines(Format);

/// A span as it is printed. Its fields are formatted once, when it opens.
struct SpanText(String);

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Lines {
    /// Only our own lines are written. h2's quote a request's query, where a token can be.
    fn enabled(&self, metadata: &Metadata<'_>, _: Context<'_, S>) -> bool {
        (metadata.module_path()).is_some_and(|module| module.starts_with("culvert"))
    }

    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        if let Some(span) = context.span(id) {
            span.extensions_mut()
                .insert(SpanText(self.0.span(attributes)));
        }
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        let mut spans = String::new();
        for span in context
            .event_scope(event)
            .into_iter()
            .flat_map(Scope::from_root)
        {
            spans.extend(span.extensions().get().map(|SpanText(text)| text.as_str()));
        }
        output::push(&self.0.line(event, &spans, jiff::Timestamp::now()));
    }
}
