//! The request to stop.

use tokio::signal::unix::{SignalKind, signal};

/// Starts listening for SIGTERM and SIGINT. The future ends when one arrives.
///
/// A container's first process has no default handlers, so every binary needs this.
pub fn termination() -> std::io::Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) = (
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    );
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}
