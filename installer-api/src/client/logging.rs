//! The log flags that every binary takes.

use std::sync::atomic::{AtomicU8, Ordering};

use tracing::{Level, Metadata};
use tracing_subscriber::filter::dynamic_filter_fn;
use tracing_subscriber::prelude::*;

/// How much to log, and in what form.
#[derive(Clone, Debug, clap::Args)]
pub struct Logging {
    /// Verbosity, as in klog: 4 adds decisions, and 6 adds each API request
    #[arg(
        short = 'v',
        long = "v",
        global = true,
        default_value_t = 0,
        value_name = "LEVEL",
        overrides_with = "verbosity"
    )]
    pub verbosity: u8,
    /// The form of each log line
    #[arg(long, global = true, value_enum, default_value_t = Format::Text)]
    pub log_format: Format,
}

/// The form of each log line.
#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Format {
    /// For people
    Text,
    /// One JSON object a line
    Json,
}

static VERBOSITY: AtomicU8 = AtomicU8::new(0);

/// The verbosity now in force.
pub fn verbosity() -> u8 {
    VERBOSITY.load(Ordering::Relaxed)
}

/// Changes the verbosity of a running binary.
pub fn set_verbosity(verbosity: u8) {
    VERBOSITY.store(verbosity, Ordering::Relaxed);
}

fn is_wanted(line: &Metadata) -> bool {
    // kube logs the body of a reply that it cannot read, and that may be a Secret.
    if ["kube", "hyper", "rustls", "tower", "axum"]
        .iter()
        .any(|library| line.target().starts_with(library))
    {
        return false;
    }
    *line.level()
        <= match verbosity() {
            0..=3 => Level::INFO,
            4..=5 => Level::DEBUG,
            _ => Level::TRACE,
        }
}

impl Logging {
    /// Starts logging to standard error.
    pub fn start(&self) {
        set_verbosity(self.verbosity);
        let lines = tracing_subscriber::fmt::layer()
            .with_writer(std::io::stderr)
            .with_target(false);
        let lines = match self.log_format {
            Format::Text => lines.boxed(),
            Format::Json => lines
                .json()
                .flatten_event(true)
                .with_span_list(false)
                .boxed(),
        };
        // A binary that embeds us may have a subscriber already, and then keeps it.
        tracing_subscriber::registry()
            .with(lines.with_filter(dynamic_filter_fn(|line, _| is_wanted(line))))
            .try_init()
            .ok();
    }
}
