//! Talking to the API server, and the other I/O that every binary needs.

mod api;
mod collection;
mod error;
mod events;
mod inputs;
pub mod logging;
mod retry;
pub mod signal;
mod transport;
pub mod watch;

pub use self::api::{Api, CONCURRENCY, config};
pub use self::collection::Collection;
pub use self::error::{ApiError, ApiFailure, ConnectError};
pub use self::events::object_reference;
pub use self::retry::{Retry, until_answered};
pub use self::transport::RequestFilter;
